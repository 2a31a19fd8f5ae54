"""`translate`."""

import sys
from contextlib import nullcontext
from pathlib import Path

from padless.config.commands import TranslateConfig
from padless.errors import UserError
from padless.files.atomic import staged_file
from padless.reports.terminal import harmless
from padless.tasks.translation.lines import translations


def run_translate(config: TranslateConfig) -> None:
    if config.out and (out := Path(config.out).expanduser()).exists():
        raise UserError(f"{config.out}: is there already. Choose another --out.")
    with staged_file(out) if config.out else nullcontext(sys.stdout.buffer) as stream:
        for line in translations(config, one_by_one=not config.files and sys.stdin.isatty()):
            stream.write(((harmless(line) if stream.isatty() else line) + "\n").encode())
            stream.flush()
