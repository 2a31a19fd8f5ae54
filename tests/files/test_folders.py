"""A folder at a URL, and locks on a file system that has none."""

import errno
import fcntl
import os
import socket
import threading
from pathlib import Path

import fsspec
import pytest

from padless.files import atomic, lease
from padless.files.folders import open_folder


@pytest.fixture(params=["s3", "memory", "local"])
def root(request, tmp_path):
    return request.getfixturevalue("s3").url if request.param == "s3" else f"{request.param}://{tmp_path}"


def test_a_name_that_looks_like_a_pattern_removes_only_its_own_files(root):
    neighbour = open_folder(f"{root}/run1", Path("cache"))
    neighbour.write("model/config.json", b"kept")
    for name in ("run[1]", "run*", "run?"):
        folder = open_folder(f"{root}/{name}", Path("cache"))
        folder.write("model/config.json", b"ours")
        folder.write("model/inner/file", b"ours")
        folder.write("model-card", b"ours")
        folder.remove("model", first="config.json")
        folder.remove("absent")
        assert folder.names() == ["model-card"]
    with fsspec.open(f"{root}/run1/model/config.json") as file:
        assert file.read() == b"kept"


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK], ids=errno.errorcode.get)
def no_flock(request, monkeypatch):
    def refuse(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", refuse)


def test_without_flock_a_dead_runs_lock_and_lease_give_way(no_flock, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.01)
    monkeypatch.setattr(lease, "DEAD_SECONDS", 0.02)
    Path("run").mkdir()
    Path(f"run/.lock-{socket.gethostname()}").write_text("1\nanother-host\n")
    Path("run/.lease").write_text('{"token": "of the dead"}')
    with lease.leased(open_folder("run", Path())) as check:
        check()


def test_without_flock_a_wait_names_the_file_to_delete(no_flock, monkeypatch):
    said, leftover = [], Path("store.lock")
    leftover.write_text("1\nanother-host\n")
    monkeypatch.setattr(atomic, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(
        atomic, "warn", lambda message: said.append(message) or threading.Timer(0.1, leftover.unlink).start()
    )
    with atomic.locked(leftover, wait=True):
        assert "store.lock" in said[0] and "delete it" in said[0]
