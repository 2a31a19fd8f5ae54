"""Files to a store. Only the shards that no earlier run has finished are made."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from padless.config.commands import PrepareConfig
from padless.config.options import TOKENIZER_HELP, DataOptions
from padless.data.encoding.encoder import PLAIN_CHATS
from padless.data.encoding.spec import EncodingSpec
from padless.data.encoding.tokenizer import Tokenizer, load_tokenizer
from padless.data.preparing import unused
from padless.data.preparing.batches import BatchEncoder
from padless.data.preparing.build import build_shards, discard_damaged
from padless.data.preparing.build_manifest import checked, sum_up
from padless.data.preparing.groups import SHARD_FILE, Group, digest, make_groups
from padless.data.preparing.stored_options import settings_of
from padless.data.readers.read import with_batches_tied
from padless.data.store.checksums import Damaged
from padless.data.store.copies import store_folder, upload
from padless.data.store.manifest import MANIFEST, SHARDS, TOKENIZER, Manifest, decode_manifest, is_store, read_manifest
from padless.data.store.store import CHECKED_AT_ONCE, Store
from padless.errors import UserError
from padless.files import hub
from padless.files.atomic import locked
from padless.files.folders import fetched, open_folder
from padless.files.inputs import MARKER, TRAINING, Input, Use, expand
from padless.files.paths import cache_folder, is_vacant
from padless.files.ranks import rank, world_size
from padless.files.urls import place_of

ENCODING_RULES = 4  # Raise this with any change that gives a record other ids or targets: cached stores are rebuilt.
STORES = "stores"  # In the cache.
_AFTER_SHARDS = ("on_error", "deduplicate")  # Options that change a store, and none of its shards.


def tokenizer_for(
    name: str, options: DataOptions, spec: EncodingSpec, *, trust_remote_code: bool, revision: str | None = None
) -> Tokenizer:
    """Return the tokenizer of this name, set up as the options and the task say."""
    tokenizer = load_tokenizer(
        name,
        revision=revision,
        chat_template=options.chat_template,
        add_tokens=options.add_tokens or (),
        document_end=options.document_end,
        lower_case=options.lower_case,
        trust_remote_code=trust_remote_code,
    )
    return spec.set_up_tokenizer(tokenizer, options)


def prepare_as_told(config: PrepareConfig, spec: EncodingSpec, given: Sequence[Input] = ()) -> tuple[Store, Tokenizer]:
    """Return the command's store and its tokenizer. A store for a URL is made in this host's cache, then uploaded."""
    cache = cache_folder(config.cache_dir)
    options = config.data
    name = config.tokenizer and fetched(config.tokenizer, cache)
    unused.refuse(unused.of_vocabulary(options, config.tokenizer, cache))
    name = spec.find_tokenizer(name, [options], cache, TRAINING, given)
    if not name:
        raise UserError(f"--tokenizer is missing. Give {TOKENIZER_HELP}.")
    tokenizer = tokenizer_for(name, options, spec, trust_remote_code=config.trust_remote_code)
    out = open_folder(config.out, cache)
    if not out.is_remote:
        return prepare(spec, options, tokenizer, out.local, given), tokenizer
    names = out.names()
    if names and MARKER not in names:
        raise _occupied(out)
    if MANIFEST in names:
        _check_replaceable(str(out), decode_manifest(out.read(MANIFEST) or b"", str(out)).sources, options)
    inputs = given or raw_inputs(options, Use(own=(config.out,)))
    key, groups = planned(spec, inputs, options, tokenizer, cache / SHARDS)
    discard_damaged(groups)
    store = cached(spec, cache, key, groups, options, tokenizer)
    if rank() == 0:
        upload(store, out)
    return store, tokenizer


def prepare(
    spec: EncodingSpec, options: DataOptions, tokenizer: Tokenizer, out: Path, given: Sequence[Input] = ()
) -> Store:
    """Make `out` the store of this data. An older store of these paths is replaced; anything else is refused."""
    out = out.expanduser().resolve()
    inputs = given or raw_inputs(options, Use(own=(out,)))
    if not is_vacant(out) and not (out / MARKER).exists():
        raise _occupied(out)
    if is_store(out):
        _check_replaceable(str(out), read_manifest(out).sources, options)
    key, groups = planned(spec, inputs, options, tokenizer, out / SHARDS)
    is_new = not out.exists()
    discard_damaged(groups)
    try:
        store = _build(spec, out, key, groups, options, tokenizer)
    except UserError:
        # What is finished is kept for the next run. Other ranks may still be at work.
        if is_new and world_size() == 1 and not any((out / SHARDS).glob("*.arrow")):
            shutil.rmtree(out, ignore_errors=True)
        raise
    _remove_unused(out, groups)
    return store


def cached(
    spec: EncodingSpec,
    cache: Path,
    key: dict[str, Any],
    groups: list[Group],
    options: DataOptions,
    tokenizer: Tokenizer,
) -> Store:
    """Return the cache's store of this key. A small one is mended first; a large one refuses its damage when read."""
    sizes = (summary.size for group in groups for _, summary in group.finished() or ())
    if sum(sizes) <= CHECKED_AT_ONCE:
        discard_damaged(groups)
    return _build(spec, cache / STORES / digest(key)[:24], key, groups, options, tokenizer)


def _occupied(out: object) -> UserError:
    return UserError(f"{out}: already holds something that is not a store. Choose another --out.")


def _check_replaceable(out: str, sources: list[str], options: DataOptions) -> None:
    """Refuse a store of other paths. More paths are allowed: the shell makes those of a glob once a file is added."""
    if not set(sources) <= set(map(place_of, options.paths)):
        raise UserError(f"{out}: already holds a store of other files. Choose another --out, or delete it.")


def raw_inputs(options: DataOptions, use: Use) -> list[Input]:
    """Return the files that the options name. A store among them is refused."""
    for path in options.paths:
        if is_store(Path(path).expanduser()):
            raise UserError(f"{path}: is a store already, which `train` and `eval` take alone. Name its files instead.")
    files = expand(options.paths, targets=options.target, use=use)
    return files if options.templates or options.transform else with_batches_tied(files, options)


def demonstrated_within(options: DataOptions, limit: int | None, cache: Path | None = None) -> DataOptions:
    """Return options whose demonstrations leave a query whole within `limit`, unless that is settled already."""
    if not options.demonstrations or options.demonstrations_within:
        return options
    if cache and store_folder(options.paths[0], cache):
        return options
    return replace(options, demonstrations_within=limit)


def planned(
    spec: EncodingSpec, inputs: Sequence[Input], options: DataOptions, tokenizer: Tokenizer, shards: Path
) -> tuple[dict[str, Any], list[Group]]:
    """Return the store's key, and the groups of inputs whose shards go into the folder `shards`. No record is read."""
    unstamped = next((file for file in inputs if file.stamp is None), None)
    if unstamped and world_size() > 1:
        raise UserError(
            f"{unstamped.name}: cannot be shared by several ranks, as nothing tells that each would read the same. "
            "Save it as a file, or prepare it in one process."
        )
    settings = settings_of(options)
    key = {"rules": ENCODING_RULES, "task": spec.name, **spec.digests(tokenizer, options.document_end)}
    if spec.identity():
        key["task settings"] = spec.identity()
    of_shards = {name: value for name, value in settings.items() if name not in _AFTER_SHARDS}
    groups = make_groups(inputs, [key, of_shards], shards, as_one=bool(options.max_tokens))
    files = digest([group.stamps for group in groups])
    names = digest([group.name for group in groups])
    return key | {"options": settings, "files": files, "shards": names}, groups


def _build(
    spec: EncodingSpec,
    folder: Path,
    key: dict[str, Any],
    groups: list[Group],
    options: DataOptions,
    tokenizer: Tokenizer,
) -> Store:
    """Make what is missing, and return the store. An older manifest stands until every new shard is whole."""
    tokenizer.check_template()
    rules = spec.rules(tokenizer, options.document_end)
    encode = BatchEncoder(spec, rules, options, tokenizer.size)
    if not (folder / MARKER).exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / MARKER).touch()
    groups[0].folder.mkdir(exist_ok=True)
    build_shards(groups, encode, options)
    with locked(folder / ".lock", wait=True):
        store = _current(folder, key)
        if store is None:
            shards = checked(groups, options)
            (folder / MANIFEST).unlink(missing_ok=True)
            contents = sum_up(shards, folder, options)
            shutil.rmtree(folder / TOKENIZER, ignore_errors=True)
            if PLAIN_CHATS in contents.ledger.notes:  # It is saved with the format that the chats were written in.
                tokenizer = tokenizer.with_template(None, options.document_end)
            hub.write_files(folder / TOKENIZER, tokenizer.standalone_files())
            Manifest(
                task=key["task"],
                key=key,
                digest=contents.digest,
                sources=list(map(place_of, options.paths)),
                start_id=rules.start,
                end_id=rules.end,
                stop_ids=contents.stop_ids or [rules.end],
                ledger=contents.ledger,
                shards=contents.shards,
                files=[file.place for group in groups for file in group.inputs],
                masks=rules.split_settings(),
                class_names=contents.class_names,
            ).write(folder)
            store = Store(folder)
    unused.warn_of_chat_flags(options, store.ledger)
    return store


def _current(folder: Path, key: dict[str, Any]) -> Store | None:
    """Return the store in this folder, unless it has another key or damaged marks on its duplicates."""
    if not is_store(folder) or read_manifest(folder).key != key:
        return None
    try:
        store = Store(folder)
        for number in range(len(store.manifest.shards)):
            store.duplicates(number)
    except Damaged:
        return None
    return store


def _remove_unused(out: Path, groups: Sequence[Group]) -> None:
    """Delete the shards of earlier data and options, and all locks."""
    names = {group.name for group in groups}
    for file in (out / SHARDS).glob("*"):
        match = SHARD_FILE.fullmatch(file.name)
        if match and (match[1] not in names or file.suffix in (".lock", ".partial")):
            file.unlink(missing_ok=True)
