"""The vocabulary of a new translation model: its store's, another tool's, or one learnt once from the data."""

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
_PIECES = (".spm", ".model")
_DECIDING = (
    *("vocab_size", "separate_vocabs", "pretokenized", "draw_seed", "source_prefix", "templates"),
    *("format", "encoding", "source_lang", "target_lang", "prompt_field", "answer_field", "literal_quotes"),
)


def vocabulary_for(
    tokenizer: str | None, datas: Sequence[DataOptions], cache: Path, given: Sequence[Input] = (), use: Use = TRAINING
) -> str:
    """A tokenizer's name or folder."""
    options = datas[0]
    files = [Path(fetched(name, cache)).expanduser() for name in options.vocabs or ()]
    if tokenizer:
        named = Path(tokenizer).expanduser()
        is_vocabulary = named.suffix in _PIECES or (options.pretokenized and named.name != "tokenizer.json")
        if not (is_vocabulary and named.is_file()):
            return tokenizer
        files = [named]
    if not files and (store := len(options.paths) == 1 and not given and store_folder(options.paths[0], cache)):
        return str(store / TOKENIZER)
    use = replace(use, is_quiet=True)
    sources = [] if files else [(given or expand(data.paths, targets=data.target, use=use), data) for data in datas]
    every = [file for inputs, _ in sources for file in inputs]
    if once := next((file for file in every if not file.stamp and not isinstance(file.rows, list)), None):
        raise UserError(f"{once.name}: cannot be read twice, as learning a vocabulary needs. Save it as a file.")
    key = [
        [hashlib.sha256(file.read_bytes()).hexdigest() for file in files],
        [[file.place, file.size, file.stamp or repr(file.rows)] for file in every],
        [[transform_digest(data), *(getattr(data, name) for name in _DECIDING)] for data in datas],
    ]
    folder = cache / VOCABULARIES / digest(key)[:24]
    with locked(folder.with_suffix(".lock"), wait=True):
        if not folder.exists():
            pairs = (pair for inputs, data in sources for pair in pairs_in(inputs, data) if pair.source and pair.target)
            if options.source_prefix:
                pairs = (Pair(f"{options.source_prefix.strip()} {pair.source}", pair.target) for pair in pairs)
            learn = _words if options.pretokenized else _pieces
            made = _converted(files) if files else learn(pairs, options)
            with staged_folder(folder) as staging:
                hub.write_files(staging, made)
    return str(folder)


def _converted(files: Sequence[Path]) -> dict[str, bytes]:
    if all(file.suffix in _PIECES for file in files):
        return vocabularies.of_pieces(files[0].read_bytes(), files[-1].read_bytes())
    return vocabularies.of_words(word for file in files for word in vocabularies.read_words(file))


def _words(pairs: Iterator[Pair], options: DataOptions) -> dict[str, bytes]:
    counts = [Counter[str]() for _ in range(1 + options.separate_vocabs)]
    for pair in pairs:
        counts[0].update(filter(None, pair.source.split(" ")))
        counts[-1].update(filter(None, pair.target.split(" ")))
    return vocabularies.of_words(word for side in counts for word in vocabularies.commonest(side, options.vocab_size))


def _pieces(pairs: Iterator[Pair], options: DataOptions) -> dict[str, bytes]:
    """From a seeded sample, and from every character of all the data."""
    draws = random.Random(options.draw_seed)
    sample: list[Pair] = []
    codes: set[str] = set()  # Marian's tokenizer reads one such as >>de<< as a single token.
    characters = [set[str]() for _ in range(1 + options.separate_vocabs)]
    for seen, pair in enumerate(pairs):
        characters[0].update(pair.source)
        characters[-1].update(pair.target)
        codes.update(code[0] for code in map(LANGUAGE_CODE.match, (pair.source, pair.target)) if code)
        if seen < SAMPLE_PAIRS:
            sample.append(pair)
        elif (place := int(draws.random() * (seen + 1))) < SAMPLE_PAIRS:
            sample[place] = pair
    if not sample:
        raise UserError(f"{options.paths[0]}: holds no pair with text on both sides. Give some.")
    sides = [[pair.source for pair in sample], [pair.target for pair in sample]]
    texts = sides if options.separate_vocabs else [sides[0] + sides[1]]
    found = [vocabularies.learn_pieces(*side, options.vocab_size) for side in zip(texts, characters, strict=True)]
    return vocabularies.of_pieces(found[0], found[-1], sorted(codes))
