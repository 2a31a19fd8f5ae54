"""The vocabulary of a new translation model: its store's, another tool's, or one learned once from the data."""

import hashlib
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from padless.config.options import DataOptions
from padless.data.preparing.groups import digest, transform_digest
from padless.data.store.copies import store_folder
from padless.data.store.manifest import TOKENIZER
from padless.errors import UserError
from padless.files import hub
from padless.files.atomic import locked, staged_folder
from padless.files.folders import fetched
from padless.files.inputs import TRAINING, Input, Use, expand
from padless.tasks.translation import vocabularies
from padless.tasks.translation.encoder import Pair, pairs_in
from padless.tasks.translation.sides import LANGUAGE_CODE

VOCABULARIES = "vocabularies"  # In the cache.
SAMPLE_PAIRS = 500_000
_SENTENCEPIECE_SUFFIXES = (".spm", ".model")
_KEY_OPTIONS = (  # The options on which a vocabulary depends, in the order that they have in its cache key.
    "vocab_size",
    "separate_vocabs",
    "pretokenized",
    "draw_seed",
    "source_prefix",
    "templates",
    "format",
    "encoding",
    "source_lang",
    "target_lang",
    "prompt_field",
    "answer_field",
    "literal_quotes",
)

_Corpus = tuple[Sequence[Input], DataOptions]  # The files of one source, and how they are read.


def vocabulary_for(
    tokenizer: str | None, sources: Sequence[DataOptions], cache: Path, given: Sequence[Input] = (), use: Use = TRAINING
) -> str:
    """Return the name or folder of the tokenizer to load. One that is converted or learned is kept in the cache."""
    options = sources[0]
    vocab_files = [Path(fetched(name, cache)).expanduser() for name in options.vocabs or ()]
    if tokenizer:
        path = Path(tokenizer).expanduser()
        if not _is_vocabulary_file(path, options):
            return tokenizer
        vocab_files = [path]

    corpora: list[_Corpus] = []
    if not vocab_files:
        if len(options.paths) == 1 and not given:
            store = store_folder(options.paths[0], cache)
            if store:
                return str(store / TOKENIZER)
        use = replace(use, is_quiet=True)
        corpora = [(given or expand(source.paths, targets=source.target, use=use), source) for source in sources]
    inputs = [file for files, _ in corpora for file in files]
    for file in inputs:
        if not file.stamp and not isinstance(file.rows, list):
            raise UserError(f"{file.name}: cannot be read twice, as learning a vocabulary needs. Save it as a file.")

    folder = cache / VOCABULARIES / _cache_key(vocab_files, inputs, sources)
    with locked(folder.with_suffix(".lock"), wait=True):
        if not folder.exists():
            if vocab_files:
                tokenizer_files = _convert(vocab_files)
            elif options.pretokenized:
                tokenizer_files = _learn_words(_read_pairs(corpora, options.source_prefix), options)
            else:
                tokenizer_files = _learn_sentencepiece(_read_pairs(corpora, options.source_prefix), options)
            with staged_folder(folder) as staging:
                hub.write_files(staging, tokenizer_files)
    return str(folder)


def _is_vocabulary_file(path: Path, options: DataOptions) -> bool:
    """Return whether --tokenizer names another tool's vocabulary, which must be converted."""
    is_word_list = options.pretokenized and path.name != "tokenizer.json"
    return (path.suffix in _SENTENCEPIECE_SUFFIXES or is_word_list) and path.is_file()


def _cache_key(vocab_files: Sequence[Path], inputs: Sequence[Input], sources: Sequence[DataOptions]) -> str:
    key = [
        [hashlib.sha256(file.read_bytes()).hexdigest() for file in vocab_files],
        [[file.place, file.size, file.stamp or repr(file.rows)] for file in inputs],
        [[transform_digest(source), *(getattr(source, name) for name in _KEY_OPTIONS)] for source in sources],
    ]
    return digest(key)[:24]


def _read_pairs(corpora: Sequence[_Corpus], source_prefix: str | None) -> Iterator[Pair]:
    """Yield each pair that has text on both sides, as the model will see it."""
    for inputs, options in corpora:
        for pair in pairs_in(inputs, options):
            if not (pair.source and pair.target):
                continue
            yield Pair(f"{source_prefix.strip()} {pair.source}", pair.target) if source_prefix else pair


def _convert(files: Sequence[Path]) -> dict[str, bytes]:
    if all(file.suffix in _SENTENCEPIECE_SUFFIXES for file in files):
        return vocabularies.of_pieces(files[0].read_bytes(), files[-1].read_bytes())
    return vocabularies.of_words(word for file in files for word in vocabularies.read_words(file))


def _learn_words(pairs: Iterator[Pair], options: DataOptions) -> dict[str, bytes]:
    """Return the files of a tokenizer that knows the most frequent words."""
    source_counts: Counter[str] = Counter()
    target_counts = Counter[str]() if options.separate_vocabs else source_counts
    for pair in pairs:
        source_counts.update(filter(None, pair.source.split(" ")))
        target_counts.update(filter(None, pair.target.split(" ")))
    words = vocabularies.commonest(source_counts, options.vocab_size)
    if options.separate_vocabs:
        words += vocabularies.commonest(target_counts, options.vocab_size)
    return vocabularies.of_words(words)


def _learn_sentencepiece(pairs: Iterator[Pair], options: DataOptions) -> dict[str, bytes]:
    """Return the files of a tokenizer that is learned from a seeded sample, and knows every character of the data."""
    rng = random.Random(options.draw_seed)
    sample: list[Pair] = []
    language_codes: set[str] = set()  # Marian's tokenizer reads one such as >>de<< as a single token.
    source_characters: set[str] = set()
    target_characters: set[str] = set()
    for seen, pair in enumerate(pairs):
        source_characters.update(pair.source)
        target_characters.update(pair.target)
        language_codes.update(code[0] for code in map(LANGUAGE_CODE.match, (pair.source, pair.target)) if code)
        if seen < SAMPLE_PAIRS:
            sample.append(pair)
        else:  # Reservoir sampling.
            slot = int(rng.random() * (seen + 1))
            if slot < SAMPLE_PAIRS:
                sample[slot] = pair
    if not sample:
        raise UserError(f"{options.paths[0]}: holds no pair with text on both sides. Give some.")

    sources = [pair.source for pair in sample]
    targets = [pair.target for pair in sample]
    size = options.vocab_size
    if options.separate_vocabs:
        source_model = vocabularies.learn_pieces(sources, source_characters, size)
        target_model = vocabularies.learn_pieces(targets, target_characters, size)
    else:
        source_model = vocabularies.learn_pieces(sources + targets, source_characters | target_characters, size)
        target_model = source_model
    return vocabularies.of_pieces(source_model, target_model, sorted(language_codes))
