"""Files to a store, built only when no store has the same key."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from padless.config.options import DataOptions
from padless.config.tree import leaves
from padless.encoding.encoder import Encoder
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError
from padless.files import hub
from padless.files.atomic import locked, staged_folder
from padless.files.paths import expand, is_vacant
from padless.preparing.build import write_shards
from padless.store.manifest import DROPPED, MANIFEST, TOKENIZER, Manifest, is_store, read_manifest
from padless.store.store import Store

ENCODING_RULES = 1  # Raise this with any change that gives a record other ids or targets: cached stores are rebuilt.


def prepare(options: DataOptions, tokenizer: Tokenizer, task: str, out: Path) -> Store:
    """Make `out` the store of this data. An older store of the same paths is replaced; anything else is refused."""
    out = out.expanduser().resolve()
    files = _inputs(options, out)
    stored = (MANIFEST, DROPPED, TOKENIZER, *(shard.name for shard in out.glob("shard-*.arrow")))
    if not is_vacant(out, but=stored if is_store(out) else ()):
        raise UserError(f"{out}: already holds something that is not a store. Choose another --out.")
    if is_store(out) and read_manifest(out).sources != _sources(options):
        raise UserError(f"{out}: already holds a store of other files. Choose another --out, or delete it.")
    return _build(out, _key(files, options, tokenizer, task), files, options, tokenizer)


def open_data(options: DataOptions, tokenizer: Tokenizer, task: str, cache: Path, out: Path | None = None) -> Store:
    """The store that `options.paths` names, or else the cached store of the files that it names."""
    if len(options.paths) == 1 and is_store(folder := Path(options.paths[0]).expanduser()):
        store = Store(folder)
        _check_fit(store, options, tokenizer)
        return store
    files = _inputs(options, cache / "stores", *[out] if out else [])
    key = _key(files, options, tokenizer, task)
    return _build(cache / "stores" / digest(key)[:24], key, files, options, tokenizer)


def digest(key: Any) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()


def _inputs(options: DataOptions, *own: Path) -> list[Path]:
    """The files to read, less those in our `own` folders, which may lie inside a folder of data."""
    for path in options.paths:
        if is_store(Path(path).expanduser()):
            raise UserError(f"{path}: is a store already, which `train` and `eval` take alone. Name its files instead.")
    files = [file for file in expand(options.paths) if not any(file.resolve().is_relative_to(f.resolve()) for f in own)]
    if not files:
        raise UserError(f"{options.paths[0]}: lies in a folder that padless writes. Keep the data apart from --out.")
    return files


def _sources(options: DataOptions) -> list[str]:
    return [str(Path(path).expanduser().absolute()) for path in options.paths]


def _key(files: list[Path], options: DataOptions, tokenizer: Tokenizer, task: str) -> dict[str, Any]:
    contents = []
    for file in files:
        with file.open("rb") as stream:
            contents.append(hashlib.file_digest(stream, "sha256").hexdigest())
    settings = {name: value for name, value in asdict(options).items() if name not in ("paths", "chat_template")}
    return {
        "rules": ENCODING_RULES,
        "task": task,
        "data": digest(contents),
        "file names": digest([str(file.absolute()) for file in files]),
        "options": settings,
        **tokenizer.digests(),
    }


def _build(folder: Path, key: dict[str, Any], files: list[Path], options: DataOptions, tokenizer: Tokenizer) -> Store:
    with locked(folder.with_name(f".{folder.name}.lock"), wait=True):
        if not is_store(folder) or read_manifest(folder).key != key:
            encoder = Encoder(
                tokenizer,
                document_end=options.document_end,
                plain_prompts=options.plain_prompts,
                parse_control_tokens=options.parse_control_tokens,
            )
            with staged_folder(folder) as staging:
                shard_examples, ledger = write_shards(
                    staging, files, encoder, vocabulary=tokenizer.size, skip_errors=options.on_error == "skip"
                )
                hub.write_files(staging / TOKENIZER, tokenizer.files)
                Manifest(
                    task=key["task"],
                    key=key,
                    sources=_sources(options),
                    files=[str(file.absolute()) for file in files],
                    shard_examples=shard_examples,
                    start_id=encoder.start,
                    end_id=encoder.end,
                    stop_ids=sorted(encoder.stops),
                    ledger=ledger,
                ).write(staging)
    return Store(folder)


def _check_fit(store: Store, options: DataOptions, tokenizer: Tokenizer) -> None:
    key, ours = store.manifest.key, tokenizer.digests()
    if key["vocabulary"] != ours["vocabulary"]:
        raise UserError(
            f"{store.folder}: was prepared with a tokenizer whose vocabulary differs from that of {tokenizer.name}. "
            "Prepare it again with this one."
        )
    if store.manifest.ledger.chats and key["chat template"] != ours["chat template"]:
        raise UserError(
            f"{store.folder}: was prepared with another chat template than that of {tokenizer.name}. Prepare it again, "
            f"or train and save with its own: --tokenizer {store.folder / TOKENIZER}"
        )
    for leaf in leaves(DataOptions):
        given, stored = leaf.value(options), key["options"].get(leaf.path[-1], leaf.value(options))
        if leaf.path != ("on_error",) and given not in (leaf.default, stored):
            raise UserError(f"{store.folder}: was prepared without this {leaf.flag}. Prepare it again with the flag.")
