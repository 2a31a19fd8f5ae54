"""What `import padless` offers. Each function imports what it needs, so that the import itself is quick."""

import json
import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from padless.errors import UserError, described, inform, warn

if TYPE_CHECKING:
    from padless.data.store.store import Store

PathLike = str | os.PathLike[str]


@contextmanager
def _refusing_as_the_command() -> Iterator[None]:
    """A missing file or a full disk is the user's to mend."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise UserError(described(error)) from None


def prepare(
    data: PathLike | Iterable[Any], *, tokenizer: PathLike | None = None, out: PathLike, **options: Any
) -> "Store":
    """Tokenize `data` into a store in the folder `out`, as `padless prepare` does.

    `data` is a path, glob or URL, a list of those, an iterable of dicts, a `datasets.Dataset` or a pandas frame.
    `options` are the command's flags, such as `text_field="body"`. The result has `len()`, `folder` and `ledger`, and
    serves as a path. Bad input raises `padless.UserError`. The ledger goes to the logger `padless`, with its notes and
    dropped records as warnings.
    """
    from padless.config.commands import PrepareConfig
    from padless.config.parsing import from_keywords
    from padless.data.preparing.prepare import prepare_as_told
    from padless.files.inputs import from_python
    from padless.planning.notes import dropped_records
    from padless.reports import ledger
    from padless.reports.terminal import log_rows

    paths, given = from_python(data)
    with _refusing_as_the_command():
        config = from_keywords(PrepareConfig, {"data": paths, "tokenizer": tokenizer, "out": out, **options})
        store, used_tokenizer = prepare_as_told(config, given)
    log_rows(ledger.store_rows(store.ledger, str(store.folder)) + ledger.token_rows(store.manifest, used_tokenizer))
    for sentence in dropped_records(store.ledger, str(store.folder)).values():
        warn(sentence)
    return store


@dataclass(frozen=True)
class Trained:
    model: str | None  # Its folder. None if a signal or the time limit stopped the run, which the same call resumes.
    evaluations: list[dict[str, Any]]  # As in run.json.


def train(config: PathLike | None = None, /, **options: Any) -> Trained:
    """Run `padless train`. What the command prints goes to the logger `padless`, with any loss of data as a warning.

    `config` is a run's YAML. `options` are the command's flags, such as `step_tokens=8192`, with `sources` as a list of
    dicts. Bad input raises `padless.UserError`. SIGINT, SIGTERM and SIGUSR1 save a checkpoint, and then have their
    usual effect: Ctrl-C raises `KeyboardInterrupt`.
    """
    from padless import api
    from padless.config.commands import TrainConfig
    from padless.config.parsing import from_keywords
    from padless.files.folders import open_folder
    from padless.files.paths import cache_folder
    from padless.reports.run_files import MODEL, SUMMARY
    from padless.training.narration import memory_advice, train_logging

    with _refusing_as_the_command():
        parsed = from_keywords(TrainConfig, options, Path(config) if config else None)
    folder = open_folder(parsed.out, cache_folder(parsed.machine.cache_dir))
    run = stopped = None
    try:
        with _refusing_as_the_command(), memory_advice(parsed):
            run = api.train(parsed)
            if run:
                _, stopped = train_logging(run)
    finally:
        if run and run.watch.signal:
            signal.raise_signal(run.watch.signal)
    model = None if stopped else f"{folder}/{MODEL}"
    if model:
        inform(f"The model is in {model}" if run else f"This run has already finished. Its model is in {model}")
    return Trained(model, json.loads(folder.read(SUMMARY) or "")["evaluations"])
