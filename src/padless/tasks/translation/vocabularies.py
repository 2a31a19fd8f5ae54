"""Tokenizers for a new translation model. `<pad>` comes last, since CTranslate2 cuts a Marian model's last row off."""

import io
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from padless.config.yaml_text import load_document
from padless.errors import UserError, cause
from padless.files.paths import read_text
from padless.tasks.translation.sides import with_settings

END = "</s>"
UNKNOWN = "<unk>"
PAD = "<pad>"
BYTES_FROM = 2000  # A smaller vocabulary cannot spare 256 entries to spell characters that it has never seen.
_NAMES = {"eos_token": END, "unk_token": UNKNOWN, "pad_token": PAD}


def learn_pieces(texts: Sequence[str], characters: set[str], size: int) -> bytes:
    """Return a SentencePiece model of at most `size` ids, `<pad>` included, that changes only extra spaces."""
    import sentencepiece

    texts = [text[:1000] for text in texts]
    byte_fallback = size >= BYTES_FROM
    needed = len(characters) + len(_NAMES) + 1  # The last is SentencePiece's mark for a space.
    if byte_fallback:
        needed += 256
    if needed > size:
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
        byte_fallback=byte_fallback,
        eos_id=0,
        unk_id=1,
        bos_id=-1,
        user_defined_symbols=sorted(characters & {"\t", "\n", "\r"}),
    )
    return model.getvalue()


def of_pieces(source: bytes, target: bytes, codes: Iterable[str] = ()) -> dict[str, bytes]:
    """Return the files of a `MarianTokenizer`. Its two models share one table of ids, as in OPUS-MT."""
    import sentencepiece

    try:
        processors = [sentencepiece.SentencePieceProcessor(model_proto=model) for model in (source, target)]
    except RuntimeError as error:
        raise UserError(f"The vocabulary is no SentencePiece model ({cause(error)}). Give one that is.") from None
    pieces = [processor.id_to_piece(piece_id) for processor in processors for piece_id in range(len(processor))]
    ids = _numbered([*pieces, END, UNKNOWN, *codes])
    files = {"source.spm": source, "target.spm": target, "vocab.json": json.dumps(ids).encode()}
    return files | _config("MarianTokenizer")


def commonest(counts: Counter[str], size: int) -> list[str]:
    """Return the most frequent words in Marian's order: at most `size`, with the special tokens."""
    words = sorted(counts.keys() - _NAMES.values(), key=lambda word: (-counts[word], word))
    return [END, UNKNOWN, *words[: max(0, size - 3)]]


def read_words(file: Path) -> list[str]:
    """Return the words of Marian's or Sockeye's vocabulary, in the order of their ids."""
    text = read_text(file)
    if file.suffix not in (".json", ".yml", ".yaml"):
        words = [line.strip(" ") for line in text.split("\n") if line.strip(" ")]
    else:
        try:
            ids = json.loads(text) if file.suffix == ".json" else load_document(text, file, yaml.CBaseLoader)
            words = sorted(ids, key=lambda word: int(ids[word]))
        except (ValueError, TypeError, KeyError):
            raise UserError(f"{file}: does not map tokens to ids. Give Marian's or Sockeye's vocabulary.") from None
    missing = [token for token in (END, UNKNOWN) if token not in words]
    if missing:
        raise UserError(f"{file}: lacks the special token {' and '.join(missing)}. Add it, or give no vocabulary.")
    return words


def of_words(words: Iterable[str]) -> dict[str, bytes]:
    """Return the files of a tokenizer that splits at spaces."""
    ids = _numbered(words)
    backend = Tokenizer(models.WordLevel(ids, UNKNOWN))
    backend.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    backend.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, ids[END])])
    backend.add_special_tokens(list(_NAMES.values()))
    files = {"tokenizer.json": backend.to_str().encode()} | _config("PreTrainedTokenizerFast")
    return with_settings(files, pretokenized=True)


def _numbered(tokens: Iterable[str]) -> dict[str, int]:
    """Return an id for each token. A `<pad>` among them, as in Sockeye, leaves a gap, so the others keep theirs."""
    unique = dict.fromkeys("<unused>" if token == PAD else token for token in tokens)
    return {token: number for number, token in enumerate([*unique, PAD])}


def _config(tokenizer_class: str) -> dict[str, bytes]:
    settings = {
        "tokenizer_class": tokenizer_class,
        **_NAMES,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return {"tokenizer_config.json": json.dumps(settings, indent=2).encode()}
