"""Lines of text to their translations."""

import sys
from collections.abc import Iterator
from itertools import islice

from padless.config import defaults
from padless.config.commands import TranslateConfig
from padless.config.options import DataOptions
from padless.data.encoding.pipeline import writes_languages
from padless.data.readers.read import Reader
from padless.errors import UserError, warn
from padless.files.inputs import SCORING, Input, expand
from padless.files.paths import cache_folder
from padless.models.devices import choose_device
from padless.models.finding import find_source, with_tokenizer
from padless.models.kinds import ENCODER_DECODER
from padless.models.layers import positions_of
from padless.models.weights import load_model
from padless.tasks.translation.data import DATA_SPEC
from padless.tasks.translation.search import saved_search
from padless.tasks.translation.translator import Translation, Translator

LINES_AT_ONCE = 2048


def translations(config: TranslateConfig, *, one_by_one: bool = False) -> Iterator[str]:
    """Yield a line for each line. Unless `one_by_one`, many are read at once, so that like lengths share a batch."""
    options = DataOptions(
        encoding=config.encoding,
        source_lang=config.source_lang,
        target_lang=config.target_lang,
        source_prefix=config.source_prefix,
    )
    inputs = expand(config.files or ("-",), use=SCORING)
    source = find_source(config.model, [ENCODER_DECODER], cache_folder(config.cache_dir))
    source, tokenizer = with_tokenizer(source, DATA_SPEC, options)
    if (config.source_lang or config.target_lang) and not writes_languages(tokenizer.hf_tokenizer):
        raise UserError(
            f"{config.model.name}: has no language codes, so --source-lang and --target-lang cannot choose. Leave them "
            'out. A model that is told its target in the source takes --source-prefix, such as ">>deu<<".'
        )
    model = load_model(source, choose_device(config.device)).eval()
    given_length = config.max_length or DATA_SPEC.trained_max_length(tokenizer)
    max_length = defaults.max_length(given_length, positions_of(model), DATA_SPEC.max_length)
    search = saved_search(source, config.search, config.given)
    translator = Translator(tokenizer, search, max_length, positions_of(model))
    length_flag = "--length-factor" if search.length_factor is not None else "--max-length"
    for file in inputs:
        for chunk in _chunks(file, options, one_by_one=one_by_one):
            sources = translator.encoded([line for _, line in chunk])
            for (line_number, _), ids, translation in zip(chunk, sources, translator(model, sources), strict=True):
                _warn_of_limits(f"{file.name}:{line_number}", len(ids), translation, length_flag)
                yield translation.text


def _chunks(file: Input, options: DataOptions, *, one_by_one: bool) -> Iterator[list[tuple[int, str]]]:
    """Yield the lines to translate together, each with its number. `one_by_one` reads them as they are typed."""
    if one_by_one:
        for line_number, line in enumerate(sys.stdin, 1):
            yield [(line_number, line)]
        return
    records = Reader(options, ()).records(file, as_lines=True)
    lines = ((record.line, str(record.content)) for record in records)
    while chunk := list(islice(lines, LINES_AT_ONCE)):
        yield chunk


def _warn_of_limits(place: str, source_tokens: int, translation: Translation, length_flag: str) -> None:
    if translation.parts > 1:
        warn(
            f"{place}: has {source_tokens} tokens, too long for --max-length. It is translated in "
            f"{translation.parts} parts."
        )
    if translation.is_cut:
        warn(f"{place}: its translation is cut at the length limit. Unless it repeats, raise {length_flag}.")
