"""What `import padless` offers. Each function imports what it needs, so that the import itself is quick."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from padless.errors import as_user_errors, warn

if TYPE_CHECKING:
    from padless.data.store.store import Store
    from padless.training.trainer import Trained

PathLike = str | os.PathLike[str]


def prepare(
    data: PathLike | Iterable[Any], *, tokenizer: PathLike | None = None, out: PathLike, **options: Any
) -> "Store":
    """Tokenize `data` into a store in the folder `out`, as `padless prepare` does.

    `data` is a path, glob or URL, a list of those, an iterable of dicts, a `datasets.Dataset` or a pandas frame.
    `options` are the command's flags, such as `text_field="body"`; `task` may also be a `padless.Task` of your own. The
    result has `len()`, `folder` and `ledger`, and serves as a path. Bad input raises `padless.UserError`. The ledger
    goes to the logger `padless`, with its notes and dropped records as warnings.
    """
    from padless.config.commands import PrepareConfig
    from padless.config.parsing import from_keywords
    from padless.data.preparing.prepare import prepare_as_told
    from padless.files.inputs import from_python
    from padless.planning.notes import dropped_records
    from padless.reports import ledger
    from padless.reports.terminal import log_rows
    from padless.tasks.registry import check_data_flags, find_data_spec

    paths, given = from_python(data)
    own_spec = getattr(options.get("task"), "data", None)  # Without `Task`, which would import torch.
    if own_spec:
        options["task"] = own_spec.name
    with as_user_errors():
        config = from_keywords(PrepareConfig, {"data": paths, "tokenizer": tokenizer, "out": out, **options})
        spec = own_spec or find_data_spec(config.task)
        check_data_flags(config, spec)
        store, used_tokenizer = prepare_as_told(config, spec, given)
    log_rows(ledger.store_rows(store.ledger, str(store.folder)) + spec.describe_framing(store.manifest, used_tokenizer))
    for sentence in dropped_records(store.ledger, str(store.folder)).values():
        warn(sentence)
    return store


def train(config: PathLike | None = None, /, *data: object, **options: Any) -> "Trained":
    """Run `padless train`, as `Trainer(...).fit()` does.

    It takes what `Trainer` takes: `train(model, data, out="run")`, or the same by keywords. A single positional
    argument is a run's YAML, whose values the keywords override.
    """
    from padless.training.job import job_from_python
    from padless.training.trainer import Trainer

    if data:
        return Trainer(config, *data, **options).fit()
    if config is not None and not isinstance(config, str | os.PathLike):
        return Trainer(config, **options).fit()
    callbacks = options.pop("callbacks", ())
    with as_user_errors():
        job = job_from_python(options, Path(config) if config else None)
    return Trainer.of_job(job, callbacks).fit()
