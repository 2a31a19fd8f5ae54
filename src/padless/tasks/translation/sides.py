"""What a tokenizer does to a source and to a target, and back."""

import json
import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from padless.data.encoding.pipeline import CONFIG, writes_languages
from padless.data.encoding.tokenizer import Rules, Tokenizer
from padless.errors import UserError, suggestion

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor
    from transformers import PreTrainedTokenizerBase

SETTINGS = "tokenizer_translation.json"  # padless's own, among a tokenizer's files.
SETTINGS_FORMAT = 1
LANGUAGE_CODE = re.compile(r">>.*?<<")  # Marian's, at the start of a text.
# The seam between two pieces of a word, as subword-nmt, OpenNMT and WordPiece mark it.
_JOINT = re.compile(r"@@(?: |$)| ?\uffed ?| ##(?=[^\s#])")


@dataclass(frozen=True)
class Side:
    """How a tokenizer encodes the source, or the target."""

    before: list[int]  # The ids that it puts before a text,
    after: list[int]  # and after it.
    unknown: int  # -1 if it has no such token.
    controls: dict[str, int]  # The tokens that begin, end and pad a sequence. Typed in a text, they stay text.
    added: dict[str, int]  # All other added tokens, such as T5's <extra_id_0>. Typed in a text, they are tokens.
    # Of a tokenizer that is built on SentencePiece itself, as Marian's is:
    pieces: bytes = b""  # The serialized model.
    ids: dict[str, int] = field(default_factory=dict)

    @cached_property
    def processor(self) -> "SentencePieceProcessor":
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=self.pieces)

    @cached_property
    def whole_tokens(self) -> re.Pattern[str]:
        """Matches, as its one group, what SentencePiece must not split: an added token, or a leading language code."""
        added = [re.escape(token) for token in sorted(self.added, key=len, reverse=True)]
        codes = ["^" + re.escape(token) for token in self.ids if LANGUAGE_CODE.fullmatch(token)]
        return re.compile(f"({'|'.join(added + codes) or '(?!)'})")

    def parsing_controls(self) -> "Side":
        """Return the side for --parse-control-tokens, under which typed control tokens are tokens too."""
        return replace(self, controls={}, added=self.added | self.controls)

    def without_typed_frame(self, ids: list[int]) -> list[int]:
        """Return a text's ids, less any of the frame's own tokens that are typed at its edges."""
        if ids and ids[:1] == self.before[:1] and ids[0] in self.added.values():
            ids = ids[1:]
        for token_id in reversed(self.after):
            if ids[-1:] == [token_id]:
                ids = ids[:-1]
        return ids

    def framed(self, ids: list[int]) -> list[int]:
        return self.before + ids + self.after


@dataclass(frozen=True)
class PairRules(Rules):
    source: Side
    target: Side

    def _vocabulary_identity(self, vocabulary: dict[str, int]) -> object:
        """The ids around a text, such as a language's code, are as much the model's as its vocabulary is."""
        return [vocabulary, [[side.before, side.after, side.pieces.hex()] for side in (self.source, self.target)]]


def pair_rules(tokenizer: Tokenizer) -> PairRules:
    hf_tokenizer = tokenizer.hf_tokenizer
    source_prefix = settings_in(tokenizer.files).get("source_prefix", "")
    source, target = sides_of(tokenizer.name, hf_tokenizer, source_prefix)
    return PairRules(
        backend="" if source.pieces else hf_tokenizer.backend_tokenizer.to_str(),
        special_tokens={},
        templates={},
        has_template=False,
        start=hf_tokenizer.pad_token_id,
        end=hf_tokenizer.eos_token_id,
        source=source,
        target=target,
    )


def settings_in(files: dict[str, bytes]) -> dict[str, Any]:
    """Return what `translate` must know of how the model was trained, from its tokenizer's files."""
    settings = json.loads(files.get(SETTINGS, b"{}"))
    version = settings.pop("format", SETTINGS_FORMAT)
    if version != SETTINGS_FORMAT:
        raise UserError(f"{SETTINGS}: has format {version}, and this padless reads {SETTINGS_FORMAT}. Upgrade padless.")
    return settings


def with_settings(files: dict[str, bytes], **settings: object) -> dict[str, bytes]:
    """Return a tokenizer's files with these settings added, less those that are off."""
    given = {name: value for name, value in settings.items() if value}
    if not given:
        return files
    content = {"format": SETTINGS_FORMAT, **settings_in(files), **given}
    return files | {SETTINGS: json.dumps(content).encode()}


def with_languages(
    name: str, hf_tokenizer: "PreTrainedTokenizerBase", files: dict[str, bytes], source: str | None, target: str | None
) -> dict[str, bytes]:
    """Set the languages of a tokenizer that writes their codes, as NLLB's does, and return its files with them."""
    if not writes_languages(hf_tokenizer):
        return files
    config = json.loads(files.get(CONFIG, b"{}"))
    known = getattr(hf_tokenizer, "lang_code_to_token", None) or hf_tokenizer.get_added_vocab()
    for flag, key, given in (("--source-lang", "src_lang", source), ("--target-lang", "tgt_lang", target)):
        code = given or config.get(key)
        if code not in known:
            hint = suggestion(code or "en", known) or f" One is {max(known, default='')}."
            raise UserError(f"{name}: needs {flag}, and one of its own codes; it is {code}.{hint}")
        setattr(hf_tokenizer, key, code)
        config[key] = code
    return files | {CONFIG: json.dumps(config, indent=2).encode()}


def sides_of(name: str, hf_tokenizer: "PreTrainedTokenizerBase", source_prefix: str) -> tuple[Side, Side]:
    """Return the source's side and the target's."""
    if hf_tokenizer.eos_token_id is None or hf_tokenizer.pad_token_id is None:
        raise UserError(f"{name}: lacks an end or a padding token. Give a translation model's tokenizer, or none.")
    control_tokens = (hf_tokenizer.bos_token, hf_tokenizer.eos_token, hf_tokenizer.pad_token)
    controls = {token: hf_tokenizer.convert_tokens_to_ids(token) for token in control_tokens if token}
    added = {token: token_id for token, token_id in hf_tokenizer.get_added_vocab().items() if token not in controls}
    unknown = -1 if hf_tokenizer.unk_token_id is None else hf_tokenizer.unk_token_id

    def side(text_argument: str, model_attribute: str, ids_attribute: str, prefix: str = "") -> Side:
        before, after = _frame(hf_tokenizer, text_argument)
        if hf_tokenizer.eos_token_id not in after:
            raise UserError(
                f"{name}: does not end a text with its end token. Give a translation model's tokenizer, or none."
            )
        if prefix:
            before += hf_tokenizer(prefix.strip(), add_special_tokens=False).input_ids
        if hf_tokenizer.unk_token_id in before:
            raise UserError(
                f"{name}: cannot spell --source-prefix {source_prefix}. Give one in the vocabulary's tokens."
            )
        processor = getattr(hf_tokenizer, model_attribute, getattr(hf_tokenizer, "sp_model", None))
        if not processor or hasattr(hf_tokenizer, "backend_tokenizer"):
            return Side(before, after, unknown, controls, added)
        ids = getattr(hf_tokenizer, ids_attribute, None) or hf_tokenizer.get_vocab()
        return Side(before, after, unknown, controls, added, pieces=processor.serialized_model_proto(), ids=ids)

    return side("text", "spm_source", "encoder", source_prefix), side("text_target", "spm_target", "target_encoder")


def _frame(hf_tokenizer: "PreTrainedTokenizerBase", text_argument: str) -> tuple[list[int], list[int]]:
    """Return the ids that it puts before and after a text that is passed under this keyword."""
    bare = hf_tokenizer(**{text_argument: "a"}, add_special_tokens=False).input_ids
    framed = hf_tokenizer(**{text_argument: "a"}, add_special_tokens=True).input_ids
    start = next(index for index in range(len(framed)) if framed[index : index + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def joined(text: str) -> str:
    """Return text that another tool has split into subwords, as it was before."""
    for space in ("\u2581", "</w>"):  # Where these stand for the spaces, every real space is a seam.
        if space in text:
            return text.replace(" ", "").replace(space, " ").strip()
    return _JOINT.sub("", text)
