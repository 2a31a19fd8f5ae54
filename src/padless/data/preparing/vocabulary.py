"""A new tokenizer from the user's files."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from padless.config.commands import TokenizerConfig
from padless.config.options import ReadOptions
from padless.data.encoding import bare
from padless.data.encoding.characters import well_formed
from padless.data.encoding.shapes import Shapes, texts_of
from padless.data.encoding.words import parts
from padless.data.readers.read import Reader, with_batches_tied
from padless.data.readers.record import Record
from padless.errors import UserError, cause
from padless.files.atomic import staged_folder
from padless.files.inputs import Input, expand
from padless.files.paths import is_vacant

_END = "<|endoftext|>"
_BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def train_tokenizer(config: TokenizerConfig) -> tuple[int, Counter[str]]:
    """Train and save a tokenizer. Return the size of its vocabulary, and the number of records `read` and `used`."""
    out = Path(config.out).expanduser().resolve()
    if not is_vacant(out):
        raise UserError(f"{config.out}: already holds something. Choose another --out.")
    inputs = with_batches_tied(expand(config.data.paths), config.data)
    backend, trainer = _untrained(config)
    counts: Counter[str] = Counter()
    try:
        backend.train_from_iterator(_texts(inputs, config.data, counts), trainer)
    except UserError:
        raise
    except Exception as error:  # tokenizers raises plain `Exception`.
        raise UserError(f"No tokenizer could be trained ({cause(error)}). Raise --vocab-size.") from None
    if not counts["used"]:
        raise UserError(f"{inputs[0].name}: holds no text to learn from. Give texts or chats.")
    size = backend.get_vocab_size()
    if size > config.vocab_size:
        raise UserError(f"--vocab-size is {config.vocab_size}, but single characters alone need {size}. Give more.")
    settings = {}
    if config.kind == "wordpiece":
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    hf_tokenizer = bare.from_backend(backend, **settings)
    with staged_folder(out) as staging:
        bare.save(hf_tokenizer, staging)
    return size, counts


def _untrained(config: TokenizerConfig) -> tuple[Tokenizer, trainers.Trainer]:
    extra = list(config.special_tokens or ())
    size = config.vocab_size
    if config.kind == "wordpiece":
        special_tokens = _BERT_TOKENS + extra
        return _wordpiece(config), trainers.WordPieceTrainer(
            vocab_size=size, special_tokens=special_tokens, show_progress=False
        )
    # Over bytes, so that any text can be spelled, and comes back as it was.
    backend = Tokenizer(models.BPE() if config.kind == "bpe" else models.Unigram())
    backend.normalizer = _normalizer(config)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer if config.kind == "bpe" else trainers.UnigramTrainer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    return backend, trainer(
        vocab_size=size, special_tokens=[_END, *extra], initial_alphabet=alphabet, show_progress=False
    )


def _wordpiece(config: TokenizerConfig) -> Tokenizer:
    """Return BERT's tokenizer, but one that cuts a long run without spaces, which WordPiece would call unknown."""
    vocabulary = {name: number for number, name in enumerate(_BERT_TOKENS)}
    hf_tokenizer = bare.wordpiece(vocabulary, lower_case=config.lower_case, strip_accents=config.strip_accents)
    backend = hf_tokenizer.backend_tokenizer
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
        if record.dropped:
            return []
        return [well_formed(text) for text in texts_of(shapes.recognise(record.fields(options.max_depth)))]

    for texts in Reader(options, shapes.known).parsed(inputs, texts_in):
        counts["read"] += 1
        if texts:
            counts["used"] += 1
            for text in texts:
                yield from parts(text)
