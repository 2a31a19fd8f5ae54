"""What `import padless` offers. Each function imports what it needs, so that the import itself is quick."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from padless.store.store import Store

PathLike = str | os.PathLike[str]


def prepare(
    data: PathLike | Iterable[Any], *, tokenizer: PathLike | None = None, out: PathLike, **options: Any
) -> "Store":
    """Tokenize `data` into a store in the folder `out`, as `padless prepare` does.

    `data` is a path, glob or URL, a list of those, an iterable of dicts, a `datasets.Dataset` or a pandas frame.
    `options` are the command's flags, such as `text_field="body"`. The result has `len()`, `folder` and `ledger`, and
    serves as a path. Bad input raises `padless.UserError`.
    """
    from padless.config.commands import PrepareConfig
    from padless.config.parsing import from_keywords
    from padless.files.inputs import from_python
    from padless.preparing.prepare import prepare_as_told

    paths, given = from_python(data)
    config = from_keywords(PrepareConfig, {"data": paths, "tokenizer": tokenizer, "out": out, **options})
    return prepare_as_told(config, given)[0]


@dataclass(frozen=True)
class Trained:
    model: str | None  # Its folder. None if a signal or the time limit stopped the run, which the same call resumes.
    evaluations: list[dict[str, Any]]  # As in run.json.


def train(config: PathLike | None = None, /, **options: Any) -> Trained:
    """Run `padless train`, printing nothing but notes.

    `config` is a run's YAML. `options` are the command's flags, such as `step_tokens=8192`, with `sources` as a list of
    dicts. Bad input raises `padless.UserError`.
    """
    from padless import api
    from padless.config.commands import TrainConfig
    from padless.config.parsing import from_keywords
    from padless.files.folders import open_folder
    from padless.files.paths import cache_folder
    from padless.training.layout import MODEL, SUMMARY
    from padless.training.watch import Stopped

    parsed = from_keywords(TrainConfig, options, Path(config) if config else None)
    run, folder = api.train(parsed), open_folder(parsed.out, cache_folder(parsed.machine.cache_dir))
    stops = [event for event in (run.events if run else ()) if isinstance(event, Stopped)]
    return Trained(None if stops else f"{folder}/{MODEL}", json.loads(folder.read(SUMMARY) or "")["evaluations"])
