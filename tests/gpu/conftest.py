"""The tests here serve a real GPU and the simulated one alike.

They need no download, and no package that `padless.Trainer` does not.
"""

from pathlib import Path

import pytest
import torch

from tests.gpu.support import update
from tests.support import documents, jsonl


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The ranks of test_ranks.py are processes of their own, which simulate their devices if they find none."""
    for item in items:
        if item.path.parent == Path(__file__).parent and item.path.name != "test_ranks.py":
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"))


@pytest.fixture(scope="session")
def causal(llama, tmp_path_factory):
    """The options that name a tiny Llama and a few documents."""
    file = tmp_path_factory.mktemp("documents") / "a.jsonl"
    return {"model": llama, "data": jsonl(file, documents([200, 2, 90, 17, 1, 12, 60]))}


@pytest.fixture(scope="session")
def cpu_update(causal, tmp_path_factory):
    """Of three steps in fp32, which tests/training holds to those of the stock model."""
    folder = tmp_path_factory.mktemp("cpu")
    return update(str(folder / "run"), "cpu", cache_dir=folder / "cache", **causal)
