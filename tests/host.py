"""What a program that calls padless would notice if padless changed it."""

import csv
import logging
import os
import random
import signal
import sys
import warnings

import numpy as np
import torch
import torch._functorch.config
import torch._inductor.config
import torch.distributed as dist
import transformers


def host_state() -> dict:
    return {
        "torch's generator": torch.get_rng_state().tolist(),
        "the GPU's generator": torch.cuda.get_rng_state().tolist() if torch.cuda.is_available() else None,
        "NumPy's generator": repr(np.random.get_state()),
        "Python's generator": random.getstate(),
        "environment": dict(os.environ),
        "warning filters": list(warnings.filters),
        "signal handlers": [signal.getsignal(number) for number in signal.Signals],
        "excepthook": sys.excepthook,
        "CSV field limit": csv.field_size_limit(),
        "logging": (logging.root.level, list(logging.root.handlers), transformers.logging.get_verbosity()),
        "threads": torch.get_num_threads(),
        "autograd": (torch.is_grad_enabled(), torch.autograd.is_multithreading_enabled()),
        "default type": torch.get_default_dtype(),
        "cuDNN attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "fp32 precision": (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision),
        "compiler": (torch._functorch.config.save_config(), torch._inductor.config.save_config()),
        "process groups": len(dist.distributed_c10d._world.pg_map),
    }


def changes_since(before: dict) -> list[str]:
    """The names of what is no longer as in `before`."""
    return [name for name, value in host_state().items() if value != before[name]]
