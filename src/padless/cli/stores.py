"""`prepare`, `show` and `tokenizer train`, none of which needs torch."""

import json

from padless.config.commands import PrepareConfig, ShowConfig, TokenizerConfig
from padless.data.encoding.tokenizer import load_tokenizer
from padless.data.preparing.prepare import prepare_as_told
from padless.data.preparing.vocabulary import train_tokenizer
from padless.data.store.manifest import TOKENIZER
from padless.data.store.store import Store
from padless.errors import UserError
from padless.files.folders import open_folder
from padless.files.paths import cache_folder
from padless.planning.data_spec import DataSpec
from padless.reports import ledger
from padless.reports.examples import as_record, print_examples
from padless.reports.terminal import Rows, console, labelled
from padless.tasks.registry import check_data_flags, find_data_spec

EXAMPLES_SHOWN = 10


def run_prepare(config: PrepareConfig, *, as_json: bool = False) -> None:
    spec = find_data_spec(config.task)
    check_data_flags(config, spec)
    store, tokenizer = prepare_as_told(config, spec)
    if as_json:
        print(json.dumps(store.ledger.to_json()))
    else:
        rows = ledger.store_rows(store.manifest.ledger, config.out) + spec.describe_framing(store.manifest, tokenizer)
        print(labelled([*rows, *_learned(spec, store), ("Store", config.out)]))


def _learned(spec: DataSpec, store: Store) -> Rows:
    """A store that cannot be trained alone, such as one with a single class, may still serve in a mixture."""
    try:
        return spec.for_stores([store]).describe()
    except UserError as error:
        return [("Note", str(error))]


def run_tokenizer(config: TokenizerConfig) -> None:
    size, counts = train_tokenizer(config)
    unused = counts["read"] - counts["used"]
    records = f"{counts['read']:,} read = {counts['used']:,} used + {unused:,} empty or skipped"
    tokenizer = f"{config.kind}, {size:,} tokens"
    if size < config.vocab_size:
        tokenizer += f", as the text yields no more than these of the {config.vocab_size:,} asked"
    print(labelled([("Records", records), ("Tokenizer", tokenizer), ("Folder", config.out)]))


def run_show(config: ShowConfig, *, as_json: bool = False) -> None:
    store = Store(open_folder(config.store, cache_folder(config.cache_dir)).fetch())
    if as_json:
        for example in range(len(store))[: config.limit]:
            print(json.dumps(as_record(store, example)))
        return
    tokenizer = load_tokenizer(str(store.folder / TOKENIZER)).hf_tokenizer
    terminal = console()
    limit = EXAMPLES_SHOWN if config.limit is None else config.limit
    print_examples(terminal, store, tokenizer, range(min(limit, len(store))))
    more = store.manifest.ledger.records_kept - limit
    if more > 0:
        terminal.print(f"{more:,} more; raise --limit to see them.")
