"""What `torch.cuda` says of the simulated device: an H100 with little memory."""

import ctypes
import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch

NAME = "Simulated GPU"
CAPABILITY = (9, 0)
MEMORY_BYTES = 64 * 2**20  # So little that the search for the largest micro-batch soon ends.
SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}


class Event:
    def __init__(self, *_, **__):
        self.seconds = None

    def record(self, stream=None):
        self.seconds = time.perf_counter()

    def elapsed_time(self, later):
        return 1000 * (later.seconds - self.seconds)

    def query(self):
        return True

    def wait(self, stream=None):
        pass

    def synchronize(self):
        pass


class Stream(nullcontext):
    def __init__(self, *_, **__):
        super().__init__()

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        pass


def install(library: ctypes.CDLL, index: int, count: int) -> None:
    generator = torch.Generator()
    library.add_device(index, count, ctypes.c_void_p(generator._cdata))
    replacements = _device(index, count) | _memory(library) | _random(generator) | _streams(library)
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch.backends.cuda.is_flash_attention_available = lambda: True
    _complete_storages(library)


# Each name below gets a function of its own, because torch._dynamo refuses one under two names.


def _device(index: int, count: int) -> dict:
    def properties(device=None):
        major, minor = torch.cuda.get_device_capability()
        total = torch.cuda.mem_get_info()[1]
        hardware = {"multi_processor_count": 132, "memory_clock_rate": 2619000, "memory_bus_width": 5120}
        return SimpleNamespace(name=NAME, major=major, minor=minor, total_memory=total, **hardware)

    def is_bf16_supported(including_emulation=True):
        return including_emulation or torch.cuda.get_device_capability() >= (8, 0)

    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: count,
        "current_device": lambda: index,
        "set_device": lambda device: None,
        "_exchange_device": lambda device: index,
        "_maybe_exchange_device": lambda device: index,
        "get_device_name": lambda device=None: NAME,
        "get_device_capability": lambda device=None: CAPABILITY,
        "get_device_properties": properties,
        "is_bf16_supported": is_bf16_supported,
    }


def _memory(library: ctypes.CDLL) -> dict:
    total = ctypes.c_int64.in_dll(library, "total_bytes")
    allocated = ctypes.c_int64.in_dll(library, "allocated_bytes")
    peak = ctypes.c_int64.in_dll(library, "peak_bytes")
    total.value = MEMORY_BYTES

    def reset_peak(device=None):
        peak.value = allocated.value

    return {
        "mem_get_info": lambda device=None: (total.value - allocated.value, total.value),
        "memory_allocated": lambda device=None: allocated.value,
        "memory_reserved": lambda device=None: allocated.value,
        "max_memory_allocated": lambda device=None: peak.value,
        "reset_peak_memory_stats": reset_peak,
        "empty_cache": lambda: None,
    }


def _random(generator: torch.Generator) -> dict:
    return {
        "manual_seed": lambda seed: generator.manual_seed(seed),
        "manual_seed_all": lambda seed: generator.manual_seed(seed),
        "get_rng_state": lambda device="cuda": generator.get_state(),
        "set_rng_state": lambda state, device="cuda": generator.set_state(state),
    }


def _streams(library: ctypes.CDLL) -> dict:
    current = Stream()
    sync_debug_mode = ctypes.c_int64.in_dll(library, "sync_debug_mode")

    def set_sync_debug_mode(mode):
        sync_debug_mode.value = SYNC_DEBUG_MODES[mode]

    return {
        "Event": Event,
        "Stream": Stream,
        "current_stream": lambda device=None: current,
        "stream": lambda stream: nullcontext(),
        "is_current_stream_capturing": lambda: False,
        "synchronize": lambda device=None: torch.zeros((), device="cuda").item(),
        "set_sync_debug_mode": set_sync_debug_mode,
    }


def _complete_storages(library: ctypes.CDLL) -> None:
    """A CPU-only torch can neither resize a device's storage, as FSDP2 does, nor clone it, as `deepcopy` does."""
    resize_on_host = torch.UntypedStorage.resize_

    def resize_(storage, size):
        if not storage.is_cuda:
            return resize_on_host(storage, size)
        library.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    def clone(storage):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    torch.UntypedStorage.resize_ = resize_
    torch.UntypedStorage.clone = clone
