"""Tokenizers for a new translation model. `<pad>` comes last, since CTranslate2 cuts a Marian model's last row off."""

import io
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from padless.config.yaml_text import load_document
from padless.errors import UserError, cause
from padless.files.paths import read_text
from padless.tasks.translation.sides import with_settings

END, UNKNOWN, PAD = "</s>", "<unk>", "<pad>"
BYTES_FROM = 2000  # A smaller vocabulary cannot spare 256 entries to spell characters that it has never seen.
_NAMES = {"eos_token": END, "unk_token": UNKNOWN, "pad_token": PAD}


def learn_pieces(texts: Sequence[str], characters: set[str], size: int) -> bytes:
    """A SentencePiece model of at most `size` ids, `<pad>` included, that changes no character but for extra spaces."""
    import sentencepiece

    texts = [text[:1000] for text in texts]
    if (needed := len(characters) + 4 + 256 * (size >= BYTES_FROM)) > size:
        raise UserError(f"--vocab-size is {size}, but single characters alone need {needed}. Give more.")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*texts, *sorted(characters)]),
        model_writer=model,
        model_type="bpe",
        vocab_size=size - 1,
        hard_vocab_limit=False,
        minloglevel=2,
        character_coverage=1.0,
        normalization_rule_name="identity",
        byte_fallback=size >= BYTES_FROM,
        eos_id=0,
        unk_id=1,
        bos_id=-1,
        user_defined_symbols=sorted(characters & {"\t", "\n", "\r"}),
    )
    return model.getvalue()


def of_pieces(source: bytes, target: bytes, codes: Iterable[str] = ()) -> dict[str, bytes]:
    """The files of a `MarianTokenizer`. Two models share one table of ids, as in OPUS-MT."""
    import sentencepiece

    try:
        both = [sentencepiece.SentencePieceProcessor(model_proto=model) for model in (source, target)]
    except RuntimeError as error:
        raise UserError(f"The vocabulary is no SentencePiece model ({cause(error)}). Give one that is.") from None
    ids = _numbered(
        [*(model.id_to_piece(number) for model in both for number in range(len(model))), END, UNKNOWN, *codes]
    )
    files = {"source.spm": source, "target.spm": target, "vocab.json": json.dumps(ids).encode()}
    return files | _config("MarianTokenizer")


def commonest(counts: Counter[str], size: int) -> list[str]:
    """In Marian's order, and at most `size` with the special tokens."""
    words = sorted(counts.keys() - _NAMES.values(), key=lambda word: (-counts[word], word))
    return [END, UNKNOWN, *words[: max(0, size - 3)]]


def read_words(file: Path) -> list[str]:
    """Marian's or Sockeye's vocabulary, in the order of its ids."""
    text = read_text(file)
    if file.suffix not in (".json", ".yml", ".yaml"):
        words = [line.strip(" ") for line in text.split("\n") if line.strip(" ")]
    else:
        try:
            ids = json.loads(text) if file.suffix == ".json" else load_document(text, file, yaml.CBaseLoader)
            words = sorted(ids, key=lambda word: int(ids[word]))
        except (ValueError, TypeError, KeyError):
            raise UserError(f"{file}: does not map tokens to ids. Give Marian's or Sockeye's vocabulary.") from None
    if missing := [token for token in (END, UNKNOWN) if token not in words]:
        raise UserError(f"{file}: lacks the special token {' and '.join(missing)}. Add it, or give no vocabulary.")
    return words


def of_words(words: Iterable[str]) -> dict[str, bytes]:
    """The files of a tokenizer that splits at spaces."""
    backend = Tokenizer(models.WordLevel(ids := _numbered(words), UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    backend.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, ids[END])])
    backend.add_special_tokens(list(_NAMES.values()))
    files = {"tokenizer.json": backend.to_str().encode()} | _config("PreTrainedTokenizerFast")
    return with_settings(files, pretokenized=True)


def _numbered(tokens: Iterable[str]) -> dict[str, int]:
    """A `<pad>` among them, as Sockeye's is, leaves its place unused, so that the others keep their ids."""
    unique = dict.fromkeys("<unused>" if token == PAD else token for token in tokens)
    return {token: number for number, token in enumerate([*unique, PAD])}


def _config(kind: str) -> dict[str, bytes]:
    settings: dict[str, Any] = {"tokenizer_class": kind, **_NAMES, "clean_up_tokenization_spaces": False}
    settings["model_input_names"] = ["input_ids", "attention_mask"]
    return {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}
