"""The `padless` command. torch is imported only by the commands that need it, after their flags are read."""

import importlib
import os
import sys

from padless.cli.flags import read_command
from padless.errors import UserError
from padless.reports.terminal import harmless

_MODULES = {"prepare": "stores", "show": "stores", "demo": "demo"}


def main(arguments: list[str] | None = None) -> int:
    # Our own lines say what matters; the libraries' advice concerns uses that padless does not make of them.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        name, config, as_json = read_command(sys.argv[1:] if arguments is None else arguments)
        command = getattr(importlib.import_module(f"padless.cli.{_MODULES.get(name, 'models')}"), f"run_{name}")
        command(config, as_json=True) if as_json else command(config)
        sys.stdout.flush()
    except UserError as error:
        return _fail(str(error))
    except BrokenPipeError:  # `padless show | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno is None:
            raise
        return _fail(
            f"{error.filename or 'A file'}: {error.strerror}. Check the path, its permissions and the free space."
        )
    except KeyboardInterrupt:
        return 130
    return 0


def _fail(message: str) -> int:
    print(f"padless: {harmless(message)}", file=sys.stderr)
    return 2
