"""What a process of the tests needs, imported once in the server from which they are all forked."""

import gc
import importlib

import numpy.ma  # noqa: F401
import peft  # noqa: F401
import pyarrow.compute  # noqa: F401
import s3fs  # noqa: F401
import torch._dynamo  # noqa: F401

import padless.cli.evaluate
import padless.cli.train  # noqa: F401
import tests.support  # noqa: F401
from padless.cli.flags import read_command
from padless.models.kernels import no_hub_kernels

for kind in ("llama", "bert", "marian"):
    importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
with no_hub_kernels():
    importlib.import_module("bitsandbytes")  # PEFT does, and it takes seconds.
read_command(["train", "--model", "m", "--data", "d", "--out", "o"])  # Builds the config's validator.
gc.freeze()  # Or each fork's first collection would copy every page that holds an object.
