"""The `padless` command. torch is imported only by the commands that need it, after their flags are read."""

import importlib
import logging
import os
import signal
import sys
import time

from padless.cli.flags import read_command
from padless.cli.tuning import TUNED_COMMANDS, tune_process
from padless.errors import UserError, described
from padless.files.ranks import local_rank, rank
from padless.reports.terminal import harmless

ECHO_SECONDS = 5  # A later rank waits with its error: if the first has it too, torchrun ends the others meanwhile.
# The module of this package that has each command's `run_` function.
_MODULES = {
    "train": "train",
    "inspect": "inspection",
    "report": "runs",
    "compare": "runs",
    "prepare": "stores",
    "show": "stores",
    "tokenizer": "stores",
    "eval": "evaluate",
    "verify": "evaluate",
    "export": "export",
    "predict": "predict",
    "generate": "generate",
    "translate": "translate",
    "import": "imports",
    "demo": "demo",
    "completion": "completion",
}


class Signalled(Exception):
    """A run has caught a signal, and saved. The command ends with the status by which a shell reports that signal."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


class _Harmless(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return harmless(record.getMessage())


def main(arguments: list[str] | None = None) -> int:
    # Our own lines say what matters; the libraries' advice concerns uses that padless does not make of them.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        name, config, as_json = read_command(sys.argv[1:] if arguments is None else arguments)
        if arguments is None:
            _own_process(name, config)
        command = getattr(importlib.import_module(f"padless.cli.{_MODULES[name]}"), f"run_{name}")
        if as_json:
            command(config, as_json=True)
        else:
            command(config)
        sys.stdout.flush()
    except UserError as error:
        return _fail(str(error))
    except BrokenPipeError:  # `padless show | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if error.errno is None:
            raise
        return _fail(described(error))
    except Signalled as signalled:
        return signalled.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _own_process(name: str, config: object) -> None:
    """Make the settings of the whole process that a command may make, and a library may not."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # Its encoding may be ASCII.
    handler = logging.StreamHandler()
    handler.setFormatter(_Harmless())
    logger = logging.getLogger("padless")
    logger.addHandler(handler)
    logger.setLevel(logging.ERROR if rank() else logging.INFO)
    if rank():
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if name in TUNED_COMMANDS:
        machine = getattr(config, "machine", config)
        tune_process(getattr(machine, "device", None))
    if _MODULES.get(name) == "stores" and not getattr(config, "trust_remote_code", False):
        # transformers then takes torch for absent, and loads a tokenizer in a third of the time.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _fail(message: str) -> int:
    if local_rank():
        time.sleep(ECHO_SECONDS)
    print(f"padless: {harmless(message)}", file=sys.stderr)
    return 2
