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
from padless.files.inputs import SCORING, expand
from padless.files.paths import cache_folder
from padless.models.devices import choose_device
from padless.models.finding import find_source, with_tokenizer
from padless.models.kinds import ENCODER_DECODER
from padless.models.layers import positions_of
from padless.models.weights import load_model
from padless.tasks.translation.data import DATA_SPEC
from padless.tasks.translation.search import saved_search
from padless.tasks.translation.translator import Translator

LINES_AT_ONCE = 2048


def translations(config: TranslateConfig, *, one_by_one: bool = False) -> Iterator[str]:
    """A line for each line. Unless `one_by_one`, many are read at once, so that like lengths share a batch."""
    read = {name: getattr(config, name) for name in ("encoding", "source_lang", "target_lang", "source_prefix")}
    options = DataOptions(**read)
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
    remedy = "--length-factor" if search.length_factor is not None else "--max-length"
    for file in inputs:
        records = Reader(options, ()).records(file, as_lines=True)
        lines = enumerate(sys.stdin, 1) if one_by_one else ((record.line, str(record.content)) for record in records)
        while held := list(islice(lines, 1 if one_by_one else LINES_AT_ONCE)):
            sources = translator.encoded([line for _, line in held])
            for (number, _), ids, translation in zip(held, sources, translator(model, sources), strict=True):
                place = f"{file.name}:{number}"
                if translation.parts > 1:
                    warn(
                        f"{place}: has {len(ids)} tokens, too long for --max-length. It is translated in "
                        f"{translation.parts} parts."
                    )
                if translation.is_cut:
                    warn(f"{place}: its translation is cut at the length limit. Unless it repeats, raise {remedy}.")
                yield translation.text
