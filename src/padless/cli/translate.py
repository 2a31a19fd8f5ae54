"""`translate`."""

import sys
from pathlib import Path
from typing import IO

from padless.config.commands import TranslateConfig
from padless.errors import UserError
from padless.files.atomic import staged_file
from padless.reports.terminal import harmless
from padless.tasks.translation.lines import translations


def run_translate(config: TranslateConfig) -> None:
    if not config.out:
        _write_translations(config, sys.stdout.buffer)
        return
    out = Path(config.out).expanduser()
    if out.exists():
        raise UserError(f"{config.out}: is there already. Choose another --out.")
    with staged_file(out) as stream:
        _write_translations(config, stream)


def _write_translations(config: TranslateConfig, stream: IO[bytes]) -> None:
    is_interactive = not config.files and sys.stdin.isatty()
    for line in translations(config, one_by_one=is_interactive):
        text = harmless(line) if stream.isatty() else line
        stream.write(f"{text}\n".encode())
        stream.flush()
