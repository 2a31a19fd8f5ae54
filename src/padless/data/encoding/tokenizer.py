"""A model's tokenizer, its chat template, and the tokens that frame a document."""

import hashlib
import json
import re
import shlex
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from padless.data.encoding import bare
from padless.data.encoding.added import with_tokens
from padless.data.encoding.pipeline import CONFIG, PIPELINE, class_name, follow_pipeline
from padless.data.encoding.template import plain_template
from padless.errors import UserError, cause, suggestion
from padless.files import hub
from padless.files.paths import read_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MARKER = re.compile(r"<\|\w+\|>|<\w+_of_turn>")
_ON_SENTENCEPIECE = ("MarianTokenizer", "M2M100Tokenizer")
_END_OF_TEXT = ("<|end_of_text|>", "<|endoftext|>")
_REMEDY = "Give --tokenizer a model's name or folder, a tokenizer.json, a SentencePiece .model or a vocab.txt."


@dataclass(frozen=True)
class Rules:
    """All of a tokenizer that decides a record's ids, as plain data: a worker needs neither transformers nor a file."""

    backend: str  # A tokenizer.json.
    special_tokens: dict[str, Any]
    templates: dict[str, str]  # The plain one, where the tokenizer has none.
    has_template: bool
    start: int | None  # The id that begins a document, if any does.
    end: int  # The id that ends one.

    def split_settings(self) -> dict[str, Any] | None:
        """Return, as JSON, what the task's splitter must know of the vocabulary beside `start` and `end`."""
        return None

    def digests(self, vocabulary: dict[str, int]) -> dict[str, str]:
        """Return a digest of each part that decides the ids."""
        parts = {
            "vocabulary": self._vocabulary_identity(vocabulary),
            "tokenizer": [self.backend, self.special_tokens, self.has_template],
            "chat template": self.templates,
        }
        return {
            name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest() for name, part in parts.items()
        }

    def _vocabulary_identity(self, vocabulary: dict[str, int]) -> object:
        return vocabulary


@dataclass(frozen=True)
class Tokenizer:
    """A transformers tokenizer, with the files from which it can be saved unchanged."""

    name: str
    hf_tokenizer: "PreTrainedTokenizerBase"
    files: dict[str, bytes]  # As the source has them: saving through transformers rewrites some, and drops others.
    template: str | None = None  # In place of the tokenizer's own chat template.
    is_extended: bool = False  # By --add-tokens.

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.hf_tokenizer.get_vocab()

    @property
    def size(self) -> int:
        """One more than the largest id. Ids may have gaps, so this can exceed the number of tokens."""
        return max(self.vocabulary.values()) + 1

    def written_ids(self) -> list[int]:
        """Return the ids of the added tokens that its chat template writes."""
        template = str(self.template or self.hf_tokenizer.chat_template or "")
        added = self.hf_tokenizer.get_added_vocab()
        return [token_id for token, token_id in added.items() if token.strip() and token in template]

    def check_template(self) -> None:
        """Refuse to encode with a --chat-template whose control tokens would be spelled as text."""
        markers = dict.fromkeys(_MARKER.findall(self.template or ""))
        foreign = [token for token in markers if token not in self.vocabulary]
        if foreign:
            raise UserError(
                f"--chat-template writes control tokens that {self.name} lacks. Pass --add-tokens "
                f"{shlex.join(foreign)}. If they are meant as plain text, save the template as chat_template.jinja in "
                "a copy of the tokenizer's folder, and give that as --tokenizer."
            )

    def rules(self, document_end: str | None = None) -> Rules:
        """Return the rules for documents and chats."""
        if not hasattr(self.hf_tokenizer, "backend_tokenizer"):
            raise UserError(
                f"{self.name}: its {type(self.hf_tokenizer).__name__} serves --task translation alone. Give another."
            )
        start = self._start_id()
        end = self._end_id(document_end)
        chat_template = self.template or self.hf_tokenizer.chat_template
        template = chat_template or self._plain_template(document_end)
        return Rules(
            backend=self.hf_tokenizer.backend_tokenizer.to_str(),
            special_tokens=self.hf_tokenizer.special_tokens_map,
            templates=template if isinstance(template, dict) else {"default": template},
            has_template=bool(chat_template),
            start=start,
            end=end,
        )

    def with_template(self, template: str | None = None, document_end: str | None = None) -> "Tokenizer":
        """Return the tokenizer with this chat template, or with the plain one, in its files too."""
        template = template or self._plain_template(document_end)
        settings = json.loads(self.files.get(CONFIG, b"{}")) | {"chat_template": template}
        files = {file: content for file, content in self.files.items() if "chat_template" not in file}
        files[CONFIG] = json.dumps(settings, indent=2).encode()
        files["chat_template.jinja"] = template.encode()
        return replace(self, files=files, template=template)

    def standalone_files(self) -> dict[str, bytes]:
        """Return files that load without the model's config, from which transformers would guess the class."""
        settings = json.loads(self.files.get(CONFIG, b"{}"))
        if "tokenizer_class" in settings:
            return self.files
        named = {
            "tokenizer_class": class_name(self.hf_tokenizer),
            "model_input_names": self.hf_tokenizer.model_input_names,
        }
        settings = named | self.hf_tokenizer.special_tokens_map | settings
        return self.files | {CONFIG: json.dumps(settings, indent=2).encode()}

    def _plain_template(self, document_end: str | None) -> str:
        start_id = self._start_id()
        start = "" if start_id is None else self.hf_tokenizer.convert_ids_to_tokens(start_id)
        end = self.hf_tokenizer.convert_ids_to_tokens(self._end_id(document_end))
        return plain_template(start, end)

    def _start_id(self) -> int | None:
        """Return the id of BOS, if `tokenizer(text)` adds one."""
        encoded = self.hf_tokenizer("a", return_special_tokens_mask=True)
        return encoded["input_ids"][0] if encoded["special_tokens_mask"][:1] == [1] else None

    def _end_id(self, chosen: str | None) -> int:
        if chosen is not None and chosen not in self.vocabulary:
            hint = suggestion(chosen, self.hf_tokenizer.get_added_vocab())
            raise UserError(f"--document-end {chosen} is not a token of {self.name}. Name one that is.{hint}")
        trained = self.hf_tokenizer.special_tokens_map.get("document_end_token")  # Saved by a run.
        for token in (chosen, trained, *_END_OF_TEXT, self.hf_tokenizer.eos_token, self.hf_tokenizer.sep_token):
            if token in self.vocabulary:
                return self.vocabulary[token]
        raise UserError(f"{self.name}: the tokenizer has no end-of-text token. Name one with --document-end.")


def load_tokenizer(
    name: str,
    *,
    revision: str | None = None,
    chat_template: str | None = None,
    add_tokens: Sequence[str] = (),
    document_end: str | None = None,
    lower_case: bool = False,
    trust_remote_code: bool = False,
) -> Tokenizer:
    """Return the tokenizer of a hub name, a folder or a single file, changed as the flags of the same names ask."""
    hf_tokenizer, files = _load(name, revision, trust_remote_code=trust_remote_code)
    if lower_case:
        files = bare.lower_cased(name, hf_tokenizer, files)
    template = ""
    if chat_template and chat_template != "plain":
        template = _read_template(chat_template)
    if add_tokens:
        control_text = f"{template or hf_tokenizer.chat_template or ''} {document_end or ''}"
        files = with_tokens(name, hf_tokenizer, files, add_tokens, control_text)
    tokenizer = Tokenizer(name, hf_tokenizer, files, is_extended=bool(add_tokens))
    return tokenizer.with_template(template, document_end) if chat_template else tokenizer


def _load(
    name: str, revision: str | None, *, trust_remote_code: bool
) -> tuple["PreTrainedTokenizerBase", dict[str, bytes]]:
    """Return transformers' tokenizer, and its files."""
    from transformers import AutoTokenizer  # Here, because it takes seconds.

    path = Path(name).expanduser()
    folder = hub.locate(name, revision)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            has_config_beside_it = path.name == PIPELINE and (folder / CONFIG).exists()
            if path.is_file() and not has_config_beside_it:
                folder = Path(scratch)
                bare.save(bare.from_file(path), folder)
            files = hub.read_files(folder, hub.TOKENIZER_FILES)
            if not files:
                raise UserError(f"{name}: holds no tokenizer. {_REMEDY}")
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Recommended: pip install sacremoses")  # Marian's never calls it.
                hf_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
            kind = type(hf_tokenizer).__name__
            if not hasattr(hf_tokenizer, "backend_tokenizer") and kind not in _ON_SENTENCEPIECE:
                raise UserError(f"{name}: {kind} is not built on the tokenizers library. {_REMEDY}")
            return hf_tokenizer, follow_pipeline(hf_tokenizer, files)
        except UserError:
            raise
        except Exception as error:  # tokenizers raises plain `Exception` on a damaged file.
            raise UserError(f"{name}: the tokenizer does not load ({cause(error)}). {_REMEDY}") from None


def _read_template(file: str) -> str:
    text = read_text(Path(file).expanduser())
    if not text.strip():
        raise UserError(f"{file}: is empty. Give --chat-template a Jinja file, or the word plain.")
    with suppress(ValueError, KeyError, TypeError):  # As chat_template.json and tokenizer_config.json hold it.
        template = json.loads(text)["chat_template"]
        if isinstance(template, str):
            return template
    return text
