"""The files that a stream began with. Its state has only their fingerprint."""

import re
from collections.abc import Sequence
from dataclasses import replace

from padless.config.options import DataOptions
from padless.data.preparing.groups import digest
from padless.data.preparing.prepare import raw_inputs
from padless.errors import UserError, warn
from padless.files.conventions import holds_records, some_names
from padless.files.inputs import Input, Use, files_in

# Of a folder with records, a stream that began in format 1 reads all files but these.
_UNREAD_IN_FORMAT_1 = re.compile(
    r"(readme|licen[cs]e(-[a-z]+)?)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|_success|_(common_)?metadata"
    r"|.*(~|\.(bak|md5|sha\d*|crc|lock|py|sh|ipynb))|(md5|sha\d*)sums(\.txt)?",
    re.I,
)


def fingerprint(files: Sequence[Input]) -> str:
    """Return a digest of every file's size and the first bytes of some, which a copy on another machine has too."""
    heads = []
    for file in files[:: 1 + len(files) // 16]:
        assert file.open
        with file.open() as stream:
            heads.append(stream.read(2**16).hex())
    return digest([[file.size for file in files], heads])


def as_begun(options: DataOptions, use: Use, begun: str) -> Use:
    """Return `use`, widened to the files that format 1 read if it is those that have the fingerprint `begun`."""
    usual = _listed(options, use)
    if usual and fingerprint(usual) == begun:
        return use
    wider = replace(use, begun_with=_read_in_format_1([*options.paths, *(options.target or ())]))
    files = _listed(options, wider)
    if not files or fingerprint(files) != begun:
        return use
    places = {file.place for file in usual}
    others = [file for file in files if file.place not in places]
    warn(f"the stream goes on with the files that it began with, though a new one would not read {some_names(others)}")
    return wider


def _listed(options: DataOptions, use: Use) -> list[Input]:
    """Return no files where the stream itself will refuse them."""
    try:
        files = raw_inputs(options, replace(use, is_quiet=True))
    except UserError:
        return []
    return files if all(file.stamp for file in files) else []


def _read_in_format_1(paths: Sequence[str]) -> frozenset[str]:
    places: set[str] = set()
    for path in paths:
        files = files_in([path])
        if any(map(holds_records, files)):
            files = [file for file in files if not _UNREAD_IN_FORMAT_1.fullmatch(file.name.rpartition("/")[2])]
        places.update(file.place for file in files)
    return frozenset(places)
