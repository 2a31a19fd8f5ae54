"""Compiles device.cpp, once for each version of it and of torch."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")
CACHE = Path.home() / ".cache" / "padless-tests"
COMPILER = os.environ.get("CXX", "c++")


def obstacle() -> str | None:
    """Why no device can be simulated here, or None if one can."""
    if torch.version.cuda or torch.version.hip:
        return "this torch is built for a GPU, and has CUDA kernels of its own"
    if sys.platform != "linux":
        return "the simulated device is built on Linux only"
    if not shutil.which(COMPILER):
        return f"there is no C++ compiler named {COMPILER}"
    return None


def built_library() -> Path:
    """The shared library's path. The first call takes about half a minute."""
    home = Path(torch.__file__).parent
    version = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = CACHE / f"simulated-cuda-{version}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            command = [COMPILER, "-std=c++20", "-shared", "-fPIC", SOURCE, "-o", unfinished]
            command += ["-isystem", home / "include", "-L", home / "lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(command, check=True)
            unfinished.rename(library)
    return library
