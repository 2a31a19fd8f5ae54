"""Packed equals alone on the device."""

import pytest
import torch

from padless.nn.attention import varlen
from tests import simulated_cuda
from tests.gpu.support import some_only_on_a_real_gpu
from tests.support import PACKED, PADDED, gradient, packed_errors, relative, stock_loss, tiny_model

SHORT = [70, 9, 9, 3, 2]
LONG = [130, *SHORT] if simulated_cuda.is_installed else [600, 550, 130, *SHORT]  # Across the real kernel's tiles.
# One for each way of attending: plain, windows, soft caps, sinks with experts, and padded.
KINDS = some_only_on_a_real_gpu(PACKED | PADDED, ("llama", "gemma3_text", "gemma2", "gpt_oss", "rwkv"))


@pytest.mark.parametrize("kind", KINDS)
def test_together_equals_alone(kind):
    model = tiny_model(kind, max_position_embeddings=600).cuda()
    result, loss_error, gradient_error = packed_errors(model, LONG if kind in PACKED else SHORT)
    assert result.path == ("packed" if kind in PACKED else "padded"), result.reason
    assert loss_error < 1e-6
    assert gradient_error < 1e-5


@pytest.mark.parametrize("kind", ["falcon", "llama4_text"])
def test_so_it_does_with_attention_on_groups_or_in_chunks(kind):
    chunks = {"attention_chunk_size": 16, "floor_scale": 16, "no_rope_layer_interval": 2, "moe_layers": []}
    model = tiny_model(kind, **chunks, intermediate_size_mlp=48).cuda()
    result, loss_error, gradient_error = packed_errors(model, SHORT)
    assert (result.path, loss_error < 1e-6, gradient_error < 1e-5) == ("packed", True, True)


@pytest.mark.parametrize("kind", KINDS)
def test_bf16_is_as_near_as_the_stock_model_and_uses_the_varlen_kernel(kind, monkeypatch):
    calls = []
    kernel = varlen.varlen_attn
    monkeypatch.setattr(varlen, "varlen_attn", lambda *given, **named: calls.append(1) or kernel(*given, **named))
    model = tiny_model(kind, max_position_embeddings=600).cuda()
    model.set_attn_implementation("eager")
    lengths = LONG if kind in PACKED else SHORT
    sequences = [(torch.randint(300, (length,)), [1] * length) for length in lengths]
    stock_loss(model, sequences).backward()
    exact = gradient(model)
    with torch.autocast("cuda", torch.bfloat16):
        loss = stock_loss(model, sequences)
    loss.backward()
    stock_error = relative(gradient(model), exact)
    result, _, gradient_error = packed_errors(model, lengths, "bf16")
    assert result.path == ("packed" if kind in PACKED else "padded"), result.reason
    assert gradient_error < 3 * stock_error
    assert kind in PADDED or bool(calls) == (kind not in ("gemma2", "gpt_oss"))
