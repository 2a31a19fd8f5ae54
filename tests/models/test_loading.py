"""Loading a model fetches no code, and leaves its caller as it was."""

import json
from contextlib import suppress
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from padless.config.options import LoraOptions, ModelOptions
from padless.models.adapters import LoraSpec, adapt
from padless.models.devices import HOST
from padless.models.kinds import DECODER
from padless.models.source import open_source
from padless.models.weights import load_model
from tests.support import save_model, tiny_model


def loaded(folder, **options):
    return load_model(open_source(ModelOptions(name=str(folder), **options), [DECODER]), HOST)


def test_no_layer_is_swapped_for_a_hub_kernel_when_the_model_loads_or_changes_mode(llama, monkeypatch):
    swaps = []
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", lambda *_, **how: swaps.append(how), raising=False)
    loaded(llama).train().eval()
    assert not swaps
    if hub_kernels.is_kernels_available():
        transformers.AutoModelForCausalLM.from_pretrained(llama, use_kernels=True).train()
        assert swaps


@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_model_that_fetches_a_kernel_as_it_is_built_does_so_only_if_asked(monkeypatch, is_trusted):
    from transformers.models.rwkv import modeling_rwkv

    folder = save_model("model", "rwkv")
    fetched = []
    for name in ("is_ninja_available", "is_torch_cuda_available", "is_kernels_available"):
        monkeypatch.setattr(modeling_rwkv, name, lambda: True)
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: fetched.append(name))
    loaded(folder, trust_remote_code=is_trusted)
    assert bool(fetched) == is_trusted


def test_bitsandbytes_fetches_no_kernel_as_peft_imports_it(monkeypatch):
    kernels = pytest.importorskip("kernels")
    fetched = []
    monkeypatch.setattr(kernels, "get_kernel", lambda name, **_: fetched.append(name))
    get_peft_model = peft.get_peft_model

    def importing(model, config):
        """As bitsandbytes.backends.cpu.ops does, once in a process."""
        with suppress(Exception):
            kernels.get_kernel("kernels-community/quantization-bitsandbytes")
        return get_peft_model(model, config)

    monkeypatch.setattr(peft, "get_peft_model", importing)
    adapt(tiny_model(), LoraSpec(LoraOptions(rank=2, alpha=2), "CAUSAL_LM", []), HOST)
    assert not fetched


def test_a_config_cannot_name_a_kernel_for_its_attention_or_experts():
    file = save_model("model", "mixtral") / "config.json"
    kernels = {"attn_implementation": "kernels-community/flash-attn2", "experts_implementation": "sonicmoe"}
    Path(file).write_text(json.dumps(json.loads(file.read_text()) | kernels))
    config = loaded("model").config
    assert config._attn_implementation == "sdpa"
    assert config._experts_implementation != "sonicmoe"


@pytest.mark.parametrize("from_scratch", [False, True])
def test_the_callers_random_generator_is_left_as_it_was(llama, from_scratch):
    before = torch.manual_seed(123).get_state()
    adapt(loaded(llama, from_scratch=from_scratch), LoraSpec(LoraOptions(rank=2, alpha=2), "CAUSAL_LM", []), HOST)
    assert torch.get_rng_state().equal(before)
