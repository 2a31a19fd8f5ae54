"""A new tokenizer from the user's files."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from padless.config.commands import TokenizerConfig
from padless.config.options import ReadOptions
from padless.data.encoding import bare
from padless.data.encoding.shapes import Shapes, texts_of, well_formed
from padless.data.encoding.words import parts
from padless.data.readers.read import Reader
from padless.data.readers.record import Record
from padless.errors import UserError, cause
from padless.files.atomic import staged_folder
from padless.files.inputs import Input, expand
from padless.files.paths import is_vacant

_END = "<|endoftext|>"
_BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def train_tokenizer(config: TokenizerConfig) -> tuple[int, Counter[str]]:
    """Returns the size of the vocabulary, and the number of records `read` and `used`."""
    out, counts = Path(config.out).expanduser().resolve(), Counter[str]()
    if not is_vacant(out):
        raise UserError(f"{config.out}: already holds something. Choose another --out.")
    inputs, extra = expand(config.data.paths), list(config.special_tokens or ())
    backend, trainer = _untrained(config, extra)
    try:
        backend.train_from_iterator(_texts(inputs, config.data, counts), trainer)
    except UserError:
        raise
    except Exception as error:  # tokenizers raises plain `Exception`.
        raise UserError(f"No tokenizer could be trained ({cause(error)}). Raise --vocab-size.") from None
    if not counts["used"]:
        raise UserError(f"{inputs[0].name}: holds no text to learn from. Give texts or chats.")
    if (size := backend.get_vocab_size()) > config.vocab_size:
        raise UserError(f"--vocab-size is {config.vocab_size}, but single characters alone need {size}. Give more.")
    inputs_of_bert = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
    stock = bare.from_backend(backend, **inputs_of_bert if config.kind == "wordpiece" else {})
    with staged_folder(out) as staging:
        bare.save(stock, staging)
    return size, counts


def _untrained(config: TokenizerConfig, extra: list[str]) -> tuple[Any, Any]:
    sizes: dict[str, Any] = {"vocab_size": config.vocab_size, "show_progress": False}
    if config.kind == "wordpiece":
        return _wordpiece(config), trainers.WordPieceTrainer(special_tokens=_BERT_TOKENS + extra, **sizes)
    # Over bytes, so that any text can be spelled, and comes back as it was.
    backend = Tokenizer(models.BPE() if config.kind == "bpe" else models.Unigram())
    backend.normalizer = _normalizer(config)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer if config.kind == "bpe" else trainers.UnigramTrainer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return backend, trainer(special_tokens=[_END, *extra], initial_alphabet=alphabet, **sizes)


def _wordpiece(config: TokenizerConfig) -> Tokenizer:
    """BERT's, but a run without spaces is cut into words, since WordPiece takes a longer one for unknown."""
    vocabulary = {name: number for number, name in enumerate(_BERT_TOKENS)}
    stock = bare.wordpiece(vocabulary, lower_case=config.lower_case, strip_accents=config.strip_accents)
    backend = stock.backend_tokenizer
    longest_word = Regex(f".{{1,{backend.model.max_input_chars_per_word}}}")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [backend.pre_tokenizer, pre_tokenizers.Split(longest_word, "isolated")]
    )
    return backend


def _normalizer(config: TokenizerConfig) -> normalizers.Normalizer | None:
    steps = []
    if config.strip_accents:
        steps += [normalizers.NFD(), normalizers.StripAccents()]
    if config.lower_case:
        steps.append(normalizers.Lowercase())
    return normalizers.Sequence(steps) if steps else None


def _texts(inputs: list[Input], options: ReadOptions, counts: Counter[str]) -> Iterator[str]:
    shapes = Shapes(options)

    def texts_in(record: Record) -> list[str]:
        return [well_formed(text) for text in texts_of(shapes.recognise(record.fields(options.max_depth)))]

    for texts in Reader(options, shapes.known).parsed(inputs, texts_in):
        counts["read"] += 1
        counts["used"] += bool(texts)
        yield from (part for text in texts or () for part in parts(text))
