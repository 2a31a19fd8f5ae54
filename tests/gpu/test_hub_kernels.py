"""A pretrained model on a GPU trains by the code that was probed, and fetches none."""

import pytest
from transformers.integrations import hub_kernels

from tests.support import documents, load, train


@pytest.mark.skipif(not hub_kernels.is_kernels_available(), reason="transformers cannot fetch kernels")
def test_a_default_run_asks_the_hub_for_no_layer(llama, monkeypatch):
    def fetch(repository):
        raise ConnectionError(f"asked for {repository}")

    monkeypatch.setattr(hub_kernels.LayerRepository, "load", fetch)
    train(llama, documents([5]), plan={"steps": 1}, machine={"device": "cuda", "micro_tokens": 64})
    with pytest.raises(ConnectionError):  # As the stock model does, once it is there.
        load(llama).cuda().set_use_kernels(True)
