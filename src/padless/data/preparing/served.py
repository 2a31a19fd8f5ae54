"""A tokenizer as it is saved with a trained model: any tool then writes the prompts that were trained, and stops."""

import copy
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from padless.data.encoding.encoder import JOINED_PROMPTS, SEPARATED_PROMPTS
from padless.data.encoding.pipeline import with_config
from padless.data.encoding.template import parsed_arguments
from padless.data.encoding.tokenizer import Rules, Tokenizer, load_tokenizer
from padless.data.store.manifest import TOKENIZER, Ledger, Manifest
from padless.data.store.store import Store
from padless.errors import warn

_TOKENS_MAP = "special_tokens_map.json"  # Some tools read the EOS there.
# As `encoding.joined` writes them.
_JOINED = r"""{#- Prompts and their answers are joined, as they were trained. #}
{%- if not tools and not messages | selectattr('tool_calls') | list %}
    {{- START }}
    {%- for message in messages %}
        {%- if message.reasoning_content %}{{ message.reasoning_content + '\n\n' }}{% endif %}
        {{- message.content }}
        {%- if message.role == 'user' %}{{ SEPARATOR }}
        {%- elif message.role == 'assistant' %}{{ END }}
        {%- else %}{{ '\n\n' }}
        {%- endif %}
    {%- endfor %}
{%- else %}
"""


@dataclass(frozen=True)
class Encoding:
    """How one source of a run was encoded."""

    ledger: Ledger
    template_args: Sequence[str] = ()
    document_end: str | None = None

    @classmethod
    def of(cls, manifest: Manifest) -> "Encoding":
        options = manifest.key["options"]
        return cls(manifest.ledger, options.get("template_args", ()), options.get("document_end"))


@dataclass(frozen=True)
class TrainedOn:
    """What a run's saved tokenizer may have to record of its data."""

    encodings: Sequence[Encoding]  # Of each source.
    stop_ids: list[int]
    max_length: int | None
    from_scratch: bool


def served(
    tokenizer: Tokenizer, encodings: Sequence[Encoding], stop_ids: list[int], *, from_scratch: bool = False
) -> Tokenizer:
    """Return `tokenizer` with the run's format in its chat template, and a trained stop as its EOS."""
    chosen_end = encodings[0].document_end
    rules = tokenizer.rules(chosen_end)
    token_of = tokenizer.hf_tokenizer.convert_ids_to_tokens
    end = token_of(rules.end)
    of_chats = [encoding for encoding in encodings if encoding.ledger.chats]

    templates = rules.templates
    separator = _separator(of_chats)
    if separator or (separator == "" and rules.has_template):
        start = "" if rules.start is None else token_of(rules.start)
        templates = {kind: _with_joining(text, start, separator, end) for kind, text in templates.items()}
    templates = _with_arguments(templates, rules, of_chats or encodings)

    tokens = {"document_end_token": end} if chosen_end else {}
    # A chat model that has only read documents still ends its answers as before.
    if of_chats or chosen_end or from_scratch or not rules.has_template:
        stops = [token_of(stop) for stop in stop_ids if stop != rules.end] or [end]
        eos = tokenizer.hf_tokenizer.eos_token
        if eos not in stops:
            tokens = {"eos_token": stops[0], "document_end_token": end}
    added = tokenizer.hf_tokenizer.get_added_vocab()  # Any other would be cut out of words once it is named.
    tokens = {key: token for key, token in tokens.items() if token in added}
    if "eos_token" in tokens and eos:
        templates = {kind: _with_old_eos(text, eos) for kind, text in templates.items()}

    if templates != rules.templates:
        tokenizer = _with_templates(tokenizer, templates)
    return _with_special_tokens(tokenizer, tokens) if tokens else tokenizer


def with_template_arguments(tokenizer: Tokenizer, encodings: Sequence[Encoding]) -> Tokenizer:
    """Return `tokenizer` with the run's --template-args in its chat template, for a model that writes no text."""
    rules = tokenizer.rules()
    templates = _with_arguments(rules.templates, rules, encodings)
    return tokenizer if templates == rules.templates else _with_templates(tokenizer, templates)


def is_served_form(tokenizer: Tokenizer, store: Store) -> bool:
    """Return whether its chat template is the one that a run on this store would save."""
    encoding = Encoding.of(store.manifest)
    saved = served(load_tokenizer(str(store.folder / TOKENIZER)), [encoding], store.manifest.stop_ids)
    return saved.rules(encoding.document_end).templates == tokenizer.rules(encoding.document_end).templates


def _separator(encodings: Sequence[Encoding]) -> str | None:
    """Return what stood between prompt and answer in most chats, or None if most went through the template."""
    counts: dict[str | None, int] = {
        "": sum(encoding.ledger.notes.get(JOINED_PROMPTS, 0) for encoding in encodings),
        "\n\n": sum(encoding.ledger.notes.get(SEPARATED_PROMPTS, 0) for encoding in encodings),
    }
    counts = {None: sum(encoding.ledger.chats for encoding in encodings) - sum(counts.values())} | counts
    commonest = max(counts, key=counts.__getitem__)
    if sum(count > 0 for count in counts.values()) > 1:
        way = "by the chat template" if commonest is None else f"with {commonest!r} before its answer"
        warn(f"the prompts are trained in several formats. The saved model writes them as most are, {way}.")
    return commonest


def _with_arguments(templates: dict[str, str], rules: Rules, encodings: Sequence[Encoding]) -> dict[str, str]:
    for variable, value in _shared_arguments(encodings).items():
        is_fixed = variable in rules.special_tokens  # transformers always passes those.
        templates = {kind: _with_variable(text, variable, value, is_fixed) for kind, text in templates.items()}
    return templates


def _shared_arguments(encodings: Sequence[Encoding]) -> dict[str, Any]:
    """Return the template's arguments on which all sources agree. The model's user chooses the others."""
    first, *others = (parsed_arguments(encoding.template_args) for encoding in encodings)
    return {name: value for name, value in first.items() if all((name, value) in other.items() for other in others)}


def _with_joining(template: str, start: str, separator: str, end: str) -> str:
    values = {"START": start, "SEPARATOR": separator, "END": end}
    head = re.sub("START|SEPARATOR|END", lambda name: repr(values[name[0]]), _JOINED)
    if head in template:
        return template
    return head + template.removesuffix("\n") + "{% endif %}"  # Jinja drops a template's last line end.


def _with_variable(template: str, name: str, value: object, is_fixed: bool) -> str:
    """Return the template with a first line that sets the variable, in place of any such line from an earlier run."""
    setting = f"{{% set {name} = "
    opening = setting if is_fixed else f"{{% if {name} is not defined %}}{setting}"
    closing = " %}{# As trained. #}\n" if is_fixed else " %}{% endif %}{# As trained. #}\n"
    template = re.sub(f"^{re.escape(opening)}.*{re.escape(closing)}", "", template, flags=re.MULTILINE)
    return opening + repr(value) + closing + template


def _with_old_eos(template: str, eos: str) -> str:
    """Return a template that writes, for `eos_token`, the token that it wrote in training."""
    if "eos_token" not in template or "{% set eos_token = " in template:
        return template
    return _with_variable(template, "eos_token", eos, is_fixed=True)


def _with_templates(tokenizer: Tokenizer, templates: dict[str, str]) -> Tokenizer:
    tokenizer = tokenizer.with_template(templates.get("default") or next(iter(templates.values())))
    if templates.keys() == {"default"}:
        return tokenizer
    files = {file: content for file, content in tokenizer.files.items() if "chat_template" not in file}
    named = [{"name": name, "template": text} for name, text in templates.items()]
    hf_tokenizer = copy.deepcopy(tokenizer.hf_tokenizer)
    hf_tokenizer.chat_template = templates
    return replace(tokenizer, hf_tokenizer=hf_tokenizer, template=None, files=with_config(files, chat_template=named))


def _with_special_tokens(tokenizer: Tokenizer, tokens: dict[str, str]) -> Tokenizer:
    files = with_config(tokenizer.files, **tokens)
    hf_tokenizer = tokenizer.hf_tokenizer
    if "eos_token" in tokens:
        hf_tokenizer = copy.deepcopy(hf_tokenizer)
        hf_tokenizer.eos_token = tokens["eos_token"]
        if _TOKENS_MAP in files:
            older = json.loads(files[_TOKENS_MAP]) | {"eos_token": tokens["eos_token"]}
            files = files | {_TOKENS_MAP: json.dumps(older, indent=2).encode()}
    return replace(tokenizer, hf_tokenizer=hf_tokenizer, files=files)
