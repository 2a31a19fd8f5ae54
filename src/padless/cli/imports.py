"""`import`."""

from pathlib import Path

import yaml

from padless.config.options import CONFIG_FORMAT, ImportConfig
from padless.errors import warn
from padless.importers import cpm


def run_import(config: ImportConfig) -> None:
    tree, notes = cpm.convert(Path(config.path).expanduser(), run_transforms=config.run_transforms)
    print(yaml.safe_dump({"format": CONFIG_FORMAT, **tree}, sort_keys=False, allow_unicode=True), end="")
    for note in notes:
        warn(note)
