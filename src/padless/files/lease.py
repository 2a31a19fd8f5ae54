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
from pathlib import Path
from typing import Any

from padless.errors import UserError, inform
from padless.files.atomic import has_flock, locked, taken
from padless.files.folders import Folder

LEASE = ".lease"
LOCK = ".lock-"  # Followed by the host's name.
BEAT_SECONDS = 3.0
DEAD_SECONDS = 20.0


def is_lease_file(name: str) -> bool:
    return name.startswith(LOCK) or name in (LEASE, f".{LEASE}.partial")


@contextmanager
def leased(folder: Folder) -> Iterator[Callable[..., None]]:
    """Hold the folder's lease. Yield a check to call before writing, which fails if the lease has been lost."""
    lock = folder.local.absolute() / f"{LOCK}{socket.gethostname()}"
    is_new = not folder.local.exists()

    def clean_up() -> None:
        with suppress(OSError):
            lock.unlink(missing_ok=True)
            if is_new:
                folder.local.rmdir()

    folder.local.mkdir(parents=True, exist_ok=True)
    can_lock = has_flock(folder.local)
    with ExitStack() as stack:
        if can_lock:
            stack.enter_context(locked(lock, wait=False, shown=str(folder)))
        stack.callback(clean_up)
        holder = _holder(folder)
        is_known_dead = can_lock and holder.get("lock") == str(lock)  # It would still hold the lock otherwise.
        if holder and not is_known_dead:
            _await_silence(folder, holder)
        lease = _Lease(folder, lock)
        lease.acquire()
        stack.callback(lease.release)
        yield lease.check


class _Lease:
    """This process's claim on a folder, which a thread renews."""

    def __init__(self, folder: Folder, lock: Path) -> None:
        self._folder = folder
        self._lock = lock
        self._token = secrets.token_hex()
        self._released = threading.Event()
        self._lost = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="padless-lease", daemon=True)

    def acquire(self) -> None:
        self._write()
        self._thread.start()

    def check(self, *, ask: bool = True) -> None:
        """Raise if another process has taken over. Unless it may `ask` the folder, go by the last beat."""
        if self._lost.is_set() or (ask and _holder(self._folder).get("token") != self._token):
            self._lost.set()
            raise UserError(
                f"{self._folder}: another padless has taken this run over, or it was deleted. This one stops."
            )

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with suppress(UserError, OSError):
            self.check()
            self._folder.remove(LEASE)

    def _write(self) -> None:
        content = {"lock": str(self._lock), "token": self._token, "beat": secrets.token_hex(4)}
        self._folder.write(LEASE, json.dumps(content).encode())

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(UserError, OSError):  # A full disk or a server that is down must not end the run.
                self.check()
                self._write()


def _holder(folder: Folder) -> dict[str, Any]:
    """Return the content of the lease's file, which is empty if nobody holds it or it is damaged."""
    with suppress(ValueError, TypeError):
        return dict(json.loads(folder.read(LEASE) or "{}"))
    return {}


def _await_silence(folder: Folder, holder: dict[str, Any]) -> None:
    """Return once the lease has been released or has stood still for long enough. Raise if it is renewed."""
    inform(f"{folder}: was in use elsewhere. Waiting up to {DEAD_SECONDS:.0f} seconds for a sign of life.")
    deadline = time.monotonic() + DEAD_SECONDS
    while True:
        current = _holder(folder)
        if not current or time.monotonic() >= deadline:
            return
        if current != holder:
            raise taken(str(folder))
        time.sleep(BEAT_SECONDS / 6)
