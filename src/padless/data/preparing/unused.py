"""Options that would do nothing, given the task, the model or a store. Each is refused or pointed out by name."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from padless.config.options import DataOptions, ReadOptions, SourceOptions
from padless.config.tree import Section, leaves
from padless.data.encoding.encoder import JOINED_PROMPTS, SEPARATED_PROMPTS
from padless.data.preparing.stored_options import as_stored
from padless.data.store.copies import store_folder
from padless.data.store.manifest import Ledger, read_manifest
from padless.errors import UserError, warn

Unused = dict[str, str]  # From a flag to why it would do nothing.

_OF_A_NEW_VOCABULARY = ("--vocab-size", "--separate-vocabs", "--vocabs")
_OF_THE_TOKENIZER = ("chat_template", "lower_case", "pretokenized", "vocab_size", "separate_vocabs", "vocabs")
# These name a store, or go into the tokenizer too.
_USED_WITH_A_STORE = ("data", "source", "target", "source_lang", "target_lang")


def refuse(unused: Unused, given: Collection[str] | None = None) -> None:
    """Raise for the first unused flag, or for the first that is among the flags `given`."""
    for flag, reason in unused.items():
        if given is None or flag in given:
            raise UserError(f"{flag} would do nothing: {reason}. Leave it out.")


def among(section: Section, flags: Iterable[str], reason: str) -> Unused:
    """Return those of these flags that are not at their defaults."""
    changed = section.changed()
    return {flag: reason for flag in flags if flag in changed}


def of_vocabulary(options: DataOptions, owner: str | None, cache: Path) -> Unused:
    """Return the flags for making a vocabulary, if the `owner` (a model or a tokenizer) or a store has one."""
    if not owner and not options.vocabs and _store_of(options, cache):
        owner = options.paths[0]
    if owner:
        return among(options, _OF_A_NEW_VOCABULARY, f"the vocabulary is that of {owner}")
    return among(options, ["--vocab-size"], "--vocabs gives the whole vocabulary") if options.vocabs else {}


def of_reading(options: DataOptions, cache: Path) -> Unused:
    """Return the flags for reading files, if the data is a store that was prepared with others."""
    store = _store_of(options, cache)
    if not store:
        return {}
    stored = read_manifest(store).key["options"]
    unused = {}
    for leaf in leaves(ReadOptions):
        value = leaf.value(options)
        if leaf.about.free or leaf.keyword in _USED_WITH_A_STORE or value == leaf.default:
            continue
        if stored.get(leaf.keyword) != as_stored(value):
            unused[leaf.flag] = f"{options.paths[0]} is a store, which was prepared without it"
    return unused


def warn_of_chat_flags(options: DataOptions, ledger: Ledger) -> None:
    """Warn of chat flags that touched no record. They are not refused, as a run's other data may need them."""
    unused: Unused = {}
    if not ledger.chats or set(ledger.shapes) == {"input_ids"}:
        unused |= among(options, ("--train-on", "--template-args"), "none is a chat")
    has_empty_prompts = ledger.documents and any("/" in shape for shape in ledger.shapes)  # Each makes a document.
    if ledger.notes.keys().isdisjoint((JOINED_PROMPTS, SEPARATED_PROMPTS)) and not has_empty_prompts:
        unused |= among(options, ["--plain-prompts"], "none is a bare prompt with its answer")
    for flag, reason in unused.items():
        warn(f"{flag} changes no record of {next(iter(options.paths), 'the data')}: {reason}.")


def check_one_tokenizer(sources: Sequence[SourceOptions], shared: DataOptions) -> None:
    """Refuse a source that would change the tokenizer. A run has one, made by the options under `data`."""
    for source in sources:
        for name in _OF_THE_TOKENIZER:
            if getattr(source, name) != getattr(shared, name):
                raise UserError(
                    f"Source {source.name}: {name} is saved with the model, so is one for all sources. "
                    "Set it under `data`."
                )


def _store_of(options: DataOptions, cache: Path) -> Path | None:
    return store_folder(options.paths[0], cache) if len(options.paths) == 1 else None
