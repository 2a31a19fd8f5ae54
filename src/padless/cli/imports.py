"""`import`."""

import importlib

import yaml

from padless.config.commands import CONFIG_FORMAT, ImportConfig
from padless.errors import warn


def run_import(config: ImportConfig) -> None:
    importer = importlib.import_module(f"padless.integrations.importers.{config.tool}")
    tree, notes = importer.convert(config.words)
    print(yaml.safe_dump({"format": CONFIG_FORMAT, **tree}, sort_keys=False, allow_unicode=True), end="")
    for note in notes:
        warn(note)
