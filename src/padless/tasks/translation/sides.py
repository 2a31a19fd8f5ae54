"""What a tokenizer does to a source and to a target, and back."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from padless.data.encoding.pipeline import writes_languages
from padless.data.encoding.tokenizer import Rules, Tokenizer
from padless.errors import UserError, suggestion

SETTINGS, SETTINGS_FORMAT = "tokenizer_translation.json", 1  # Ours, among a tokenizer's files.
LANGUAGE_CODE = re.compile(r">>.*?<<")  # Marian's, at the start of a text.
# The seam between two pieces of a word, as subword-nmt, OpenNMT and WordPiece mark it.
_JOINT = re.compile(r"@@(?: |$)| ?\uffed ?| ##(?=[^\s#])")


@dataclass(frozen=True)
class Side:
    before: list[int]
    after: list[int]
    unknown: int
    controls: dict[str, int]  # The tokens that begin, end and pad a sequence. Typed in a text, they stay text.
    added: dict[str, int]  # All other added tokens, such as T5's <extra_id_0>. Typed in a text, they are tokens.
    # Of a tokenizer that is built on SentencePiece itself, as Marian's is:
    pieces: bytes = b""
    ids: dict[str, int] = field(default_factory=dict)

    @cached_property
    def processor(self) -> Any:
        import sentencepiece

        return sentencepiece.SentencePieceProcessor(model_proto=self.pieces)

    @cached_property
    def whole_tokens(self) -> re.Pattern[str]:
        """Matches, as its one group, what SentencePiece must not split: an added token, or a leading language code."""
        added = [re.escape(token) for token in sorted(self.added, key=len, reverse=True)]
        codes = ["^" + re.escape(token) for token in self.ids if LANGUAGE_CODE.fullmatch(token)]
        return re.compile(f"({'|'.join(added + codes) or '(?!)'})")

    def without_typed_frame(self, ids: list[int]) -> list[int]:
        """A text's ids, less any of the frame's own tokens that are typed at its edges."""
        if ids and ids[:1] == self.before[:1] and ids[0] in self.added.values():
            ids = ids[1:]
        for number in reversed(self.after):
            if ids[-1:] == [number]:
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
    source, target = sides_of(tokenizer.name, hf_tokenizer, settings_in(tokenizer.files).get("source_prefix", ""))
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
    """What `translate` must know of how the model was trained."""
    found = json.loads(files.get(SETTINGS, b"{}"))
    if (version := found.pop("format", SETTINGS_FORMAT)) != SETTINGS_FORMAT:
        raise UserError(f"{SETTINGS}: has format {version}, and this padless reads {SETTINGS_FORMAT}. Upgrade padless.")
    return found


def with_settings(files: dict[str, bytes], **settings: Any) -> dict[str, bytes]:
    if not (given := {name: value for name, value in settings.items() if value}):
        return files
    return files | {SETTINGS: json.dumps({"format": SETTINGS_FORMAT, **settings_in(files), **given}).encode()}


def with_languages(
    name: str, stock: Any, files: dict[str, bytes], source: str | None, target: str | None
) -> dict[str, bytes]:
    """Set them on a tokenizer that writes language codes, as NLLB's and mBART's do, and in its files."""
    if not writes_languages(stock):
        return files
    saved = json.loads(files.get("tokenizer_config.json", b"{}"))
    known = getattr(stock, "lang_code_to_token", None) or stock.get_added_vocab()
    for flag, key, given in (("--source-lang", "src_lang", source), ("--target-lang", "tgt_lang", target)):
        if (code := given or saved.get(key)) not in known:
            hint = suggestion(code or "en", known) or f" One is {max(known, default='')}."
            raise UserError(f"{name}: needs {flag}, and one of its own codes; it is {code}.{hint}")
        setattr(stock, key, code)
        saved[key] = code
    return files | {"tokenizer_config.json": json.dumps(saved, indent=2).encode()}


def sides_of(name: str, stock: Any, prefix: str) -> tuple[Side, Side]:
    if stock.eos_token_id is None or stock.pad_token_id is None:
        raise UserError(f"{name}: lacks an end or a padding token. Give a translation model's tokenizer, or none.")
    controls = {
        token: stock.convert_tokens_to_ids(token)
        for token in (stock.bos_token, stock.eos_token, stock.pad_token)
        if token
    }
    added = {token: number for token, number in stock.get_added_vocab().items() if token not in controls}
    unknown = -1 if stock.unk_token_id is None else stock.unk_token_id
    sides = []
    for role, model, ids in (("text", "spm_source", "encoder"), ("text_target", "spm_target", "target_encoder")):
        inner, whole = (stock(**{role: "a"}, add_special_tokens=framed).input_ids for framed in (False, True))
        first = next(n for n in range(len(whole)) if whole[n : n + len(inner)] == inner)
        before, after = whole[:first], whole[first + len(inner) :]
        if stock.eos_token_id not in after:
            raise UserError(
                f"{name}: does not end a text with its end token. Give a translation model's tokenizer, or none."
            )
        before += stock(prefix.strip(), add_special_tokens=False).input_ids if prefix and role == "text" else []
        if stock.unk_token_id in before:
            raise UserError(f"{name}: cannot spell --source-prefix {prefix}. Give one in the vocabulary's tokens.")
        pieces: tuple[Any, ...] = ()
        processor = getattr(stock, model, getattr(stock, "sp_model", None))
        if processor and not hasattr(stock, "backend_tokenizer"):
            pieces = (processor.serialized_model_proto(), getattr(stock, ids, None) or stock.get_vocab())
        sides.append(Side(before, after, unknown, controls, added, *pieces))
    return sides[0], sides[1]


def joined(text: str) -> str:
    """Text that is split into pieces, as it was before."""
    for space in ("\u2581", "</w>"):  # Where these stand for the spaces, every real space is a seam.
        if space in text:
            return text.replace(" ", "").replace(space, " ").strip()
    return _JOINT.sub("", text)
