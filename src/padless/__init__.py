"""Train transformers on your own files with no padding, no leakage and no lost token."""

import os

from padless.errors import UserError
from padless.public import prepare

__all__ = ["UserError", "__version__", "prepare"]
__version__ = "0.1.0"

# Huge pages for large CPU tensors, which otherwise fault in 4 KB at a time on every step. torch reads this as it loads.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
