"""What `import padless` offers. Each function imports what it needs, so that the import itself is quick."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from padless.store.store import Store

PathLike = str | os.PathLike[str]


def prepare(data: PathLike | Iterable[Any], *, tokenizer: PathLike, out: PathLike, **options: Any) -> "Store":
    """Tokenize `data` into a store in the folder `out`, as `padless prepare` does.

    `data` is a path, glob or URL, a list of those, an iterable of dicts, a `datasets.Dataset` or a pandas frame.
    `options` are the command's flags, such as `text_field="body"`. The result has `len()`, `folder` and `ledger`, and
    serves as a path. Bad input raises `padless.UserError`.
    """
    from padless.config.options import PrepareConfig
    from padless.config.parsing import from_keywords
    from padless.files.inputs import from_python
    from padless.preparing.prepare import prepare_as_told

    paths, given = from_python(data)
    config = from_keywords(PrepareConfig, {"data": paths, "tokenizer": tokenizer, "out": out, **options})
    return prepare_as_told(config, given)[0]
