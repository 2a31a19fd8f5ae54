"""Settings of the whole process that speed up a CPU. None can be taken back, so the library makes none of them."""

import ctypes
import os
import platform

TUNED_COMMANDS = ("train", "demo", "eval", "verify", "translate", "generate", "predict")  # Those that run a model.
_M_TRIM_THRESHOLD = -1  # From malloc.h.
_M_MMAP_MAX = -4


def tune_process(device: str | None) -> None:
    """Call it before torch is imported, which reads the environment once. `device` is the flag's value."""
    # Huge pages for large tensors, which otherwise fault in 4 KB at a time on every step.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if "OMP_WAIT_POLICY" not in os.environ:
        # By default an idle OpenMP thread spins for milliseconds. Beside other busy processes it then uses up the turn
        # on the core that the thread it waits for needs.
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")

    from padless.models.devices import fastest_device

    if (device or fastest_device()) == "cpu" and platform.libc_ver()[0] == "glibc":
        # Reuse freed memory, which glibc would hand back for the kernel to zero and map again for the next batch.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
