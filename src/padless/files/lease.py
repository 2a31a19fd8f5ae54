"""One writer for a folder, among any hosts, with no lock that outlives its holder.

The holder rewrites a small file every few seconds. Whoever sees that file stand still may take over; no clocks are
compared. On the holder's own host a lock of the operating system, where there is one, gives the answer at once.
"""

import json
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from padless.errors import UserError, inform
from padless.files.atomic import has_flock, locked, taken
from padless.files.folders import Folder

LEASE, LOCK = ".lease", ".lock-"
BEAT_SECONDS, DEAD_SECONDS = 3.0, 20.0


def is_lease_file(name: str) -> bool:
    return name.startswith(LOCK) or name in (LEASE, f".{LEASE}.partial")


@contextmanager
def leased(folder: Folder) -> Iterator[Callable[..., None]]:
    """Yields a check to make before writing, which fails if this process stood still for so long that it lost out."""
    lock, is_new = folder.local.absolute() / f"{LOCK}{socket.gethostname()}", not folder.local.exists()
    ours, done = {"lock": str(lock), "token": secrets.token_hex()}, threading.Event()
    lost = threading.Event()

    def check(*, ask: bool = True) -> None:
        """Unless it may `ask` the folder, it goes by the last beat."""
        if lost.is_set() or (ask and _holder(folder).get("token") != ours["token"]):
            lost.set()
            raise UserError(f"{folder}: another padless has taken this run over, or it was deleted. This one stops.")

    def write() -> None:
        folder.write(LEASE, json.dumps(ours | {"beat": secrets.token_hex(4)}).encode())

    def beat() -> None:
        while not done.wait(BEAT_SECONDS):
            with suppress(UserError, OSError):  # A full disk or a server that is down must not end the run.
                check()
                write()

    def release() -> None:
        done.set()
        thread.join()
        with suppress(UserError, OSError):
            check()
            folder.remove(LEASE)

    def tidy() -> None:
        with suppress(OSError):
            lock.unlink(missing_ok=True)
            if is_new:
                folder.local.rmdir()

    folder.local.mkdir(parents=True, exist_ok=True)
    can_lock = has_flock(folder.local)
    with ExitStack() as ending:
        if can_lock:
            ending.enter_context(locked(lock, wait=False, shown=str(folder)))
        ending.callback(tidy)
        theirs = _holder(folder)
        is_known_dead = can_lock and theirs.get("lock") == ours["lock"]
        if theirs and not is_known_dead:
            _await_silence(folder, theirs)
        write()
        (thread := threading.Thread(target=beat, name="padless-lease", daemon=True)).start()
        ending.callback(release)
        yield check


def _holder(folder: Folder) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(folder.read(LEASE) or "{}"))
    return {}


def _await_silence(folder: Folder, theirs: dict[str, Any]) -> None:
    inform(f"{folder}: was in use elsewhere. Waiting up to {DEAD_SECONDS:.0f} seconds for a sign of life.")
    deadline = time.monotonic() + DEAD_SECONDS
    while (now := _holder(folder)) and time.monotonic() < deadline:
        if now != theirs:
            raise taken(str(folder))
        time.sleep(BEAT_SECONDS / 6)
