"""Keeps libraries from fetching compiled code from the Hugging Face Hub on their own."""

import importlib.util
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Make each fetch in the block fail, after which its caller goes on with code of its own.

    No setting stops these: RWKV, YOSO and MRA fetch as they are built on CUDA, and bitsandbytes as it is imported.
    """
    refusal = ImportError("padless fetches no kernel from the Hub")
    with ExitStack() as stack:
        stack.enter_context(mock.patch("transformers.integrations.hub_kernels.get_kernel", side_effect=refusal))
        if importlib.util.find_spec("kernels"):
            stack.enter_context(mock.patch("kernels.get_kernel", side_effect=refusal))
        advice = logging.getLogger("bitsandbytes.backends.cpu.ops")  # To install what is installed.
        stack.enter_context(mock.patch.object(advice, "disabled", True))
        yield
