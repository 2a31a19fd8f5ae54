"""JSON Lines, plain or gzip."""

import gzip
import json
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padless.errors import RecordError, UserError, cause


@dataclass(frozen=True)
class Record:
    """One line, not yet parsed, so that a broken one can be skipped without ending the file."""

    line: int
    content: bytes

    def fields(self) -> dict[str, Any]:
        try:
            found = json.loads(self.content.decode("utf-8-sig"), object_pairs_hook=_unique)
            if b"\\ud" in self.content or b"\\uD" in self.content:
                json.dumps(found, ensure_ascii=False).encode()
        except UnicodeDecodeError:
            raise RecordError("this is not UTF-8 text. Save the file as UTF-8 JSONL (with gzip, name it .gz)") from None
        except UnicodeEncodeError as error:
            half = f"\\u{ord(error.object[error.start]):04x}"
            raise RecordError(f"{half} is half of a character (a lone surrogate). Remove it") from None
        except json.JSONDecodeError as error:
            fault = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
            if error.doc.strip() == "[":
                fault = "it opens a JSON array"
            elif "\r" in error.doc.strip():
                fault = "the lines end in a lone CR, not LF"
            raise RecordError(f"this line is not JSON ({fault}). Write one whole object on each line") from None
        except (RecursionError, ValueError) as error:
            raise RecordError(f"this line cannot be read ({cause(error)}). Simplify it") from None
        if not isinstance(found, dict):
            raise RecordError('this line is not a JSON object. Write one on each line, such as {"text": "..."}')
        return found


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        repeated = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise RecordError(f"the field {json.dumps(repeated)} occurs twice in one object. Keep one")
    return fields


def read(file: Path) -> Iterator[Record]:
    line = 0
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            for line, content in enumerate(stream, 1):
                if content.removeprefix(b"\xef\xbb\xbf").strip():
                    yield Record(line, content)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(
            f"{file}:{line + 1}: this is not whole gzip data ({cause(error)}). "
            "Fetch the file again or, if it is plain text, take .gz off its name."
        ) from None
