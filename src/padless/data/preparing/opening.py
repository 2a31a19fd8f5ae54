"""The store that a run reads: the one that it names, if that fits, or else the cached one of its files."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from padless.config.options import DataOptions
from padless.data.encoding.spec import EncodingSpec
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.preparing.held_out import check_apart
from padless.data.preparing.prepare import ENCODING_RULES, STORES, cached, planned, raw_inputs
from padless.data.preparing.served import is_served_form
from padless.data.preparing.stored_options import READ_KEYWORDS, settings_of, with_stored_encoding
from padless.data.store.copies import store_folder
from padless.data.store.manifest import SHARDS, TOKENIZER
from padless.data.store.store import Store
from padless.errors import UserError, warn
from padless.files.inputs import TRAINING, Use
from padless.files.urls import place_of


@dataclass(frozen=True)
class Pinned:
    """The store that a run began with."""

    key: dict[str, Any]
    sources: list[str]
    open: Callable[[], Store | None]
    keeps_files: bool = True  # Whether all its files are read again, even those that a new run would leave out.

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier padless made it, by other rules."""
        return self.key["rules"] != ENCODING_RULES


def open_data(
    spec: EncodingSpec,
    options: DataOptions,
    tokenizer: Tokenizer,
    cache: Path,
    use: Use = TRAINING,
    pinned: Pinned | None = None,
) -> Store:
    """Return the store that `options.paths` names, or else the cached store of the files that it names."""
    folder = store_folder(options.paths[0], cache) if len(options.paths) == 1 else None
    if folder:
        named = Store(folder)
        if not pinned:
            check_apart(named, use)
        return _fitting(spec, named, options, tokenizer)
    earlier = pinned.open() if pinned else None
    own = (*use.own, *(cache / name for name in (STORES, SHARDS, "remote")))
    begun_with = frozenset(earlier.manifest.files if pinned and pinned.keeps_files and earlier else ())
    try:
        inputs = raw_inputs(options, replace(use, own=own, begun_with=begun_with))
    except UserError as error:
        if not (pinned and earlier and pinned.sources == list(map(place_of, options.paths))):
            raise
        warn(f"the run goes on with the store that it began with, since {str(error).partition('. ')[0]}.")
        return _fitting(spec, earlier, options, tokenizer)
    key, groups = planned(spec, inputs, options, tokenizer, cache / SHARDS)
    # A run keeps its store, even where a later padless would encode the same files otherwise.
    parts = key.keys() - {"rules", "shards"}
    if pinned and pinned.is_outdated:
        parts.remove("tokenizer")  # How a tokenizer is loaded is one of the rules.
    if pinned and earlier and all(pinned.key.get(part) == key[part] for part in parts):
        return earlier
    return cached(spec, cache, key, groups, options, tokenizer)


def alike(store: Store, options: DataOptions) -> DataOptions:
    """Return options that encode other files as the store was, which need not be as the flags say."""
    return with_stored_encoding(options, store.manifest.key["options"])


def _fitting(spec: EncodingSpec, store: Store, options: DataOptions, tokenizer: Tokenizer) -> Store:
    """Return the store, once it is known to have been prepared for this task, tokenizer and options."""
    key = store.manifest.key
    if key["task"] != spec.name:
        raise UserError(
            f"{store.folder}: was prepared for --task {key['task']}, and this is {spec.name}. Make both alike."
        )
    if key.get("task settings", {}) != spec.identity():
        raise UserError(f"{store.folder}: was prepared with other settings of the task {spec.name}. Prepare it again.")
    digests = spec.digests(tokenizer, key["options"].get("document_end"))
    if key["vocabulary"] != digests["vocabulary"]:
        raise UserError(
            f"{store.folder}: was prepared with a tokenizer whose vocabulary differs from that of {tokenizer.name}. "
            "Prepare it again with this one."
        )
    if store.ledger.chats and key["chat template"] != digests["chat template"] and not is_served_form(tokenizer, store):
        raise UserError(
            f"{store.folder}: was prepared with another chat template than that of {tokenizer.name}. Prepare it again, "
            f"or train and save with its own: --tokenizer {shlex.quote(str(store.folder / TOKENIZER))}"
        )
    for name, value in settings_of(options).items():
        if name not in READ_KEYWORDS and value != key["options"].get(name):
            flag = "--" + name.replace("_", "-")
            raise UserError(f"{store.folder}: was prepared without this {flag}. Prepare it again with the flag.")
    return store
