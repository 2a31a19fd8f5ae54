"""The CUDA call, on a CPU: a stand-in for the kernel holds it to the limits that the real one has."""

import numpy as np
import pytest
import torch

from padless.batching.assignment import BatchLayout
from padless.models.kinds import ENCODER, ENCODER_DECODER
from padless.models.probing.probe import probe
from padless.nn.attention import varlen
from padless.nn.attention.hook import packed_attention
from padless.nn.attention.metadata import AttentionMetadata
from tests.encoders import tiny_encoder
from tests.support import packed_errors, tiny_model
from tests.translators import tiny_translator
from tests.trees import varlen_by_formula


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = []

    def kernel(query, key, value, query_edges, key_edges, longest, _, *, scale, window_size, enable_gqa=False):
        assert query.dtype == key.dtype == value.dtype == torch.bfloat16
        assert query_edges.dtype == key_edges.dtype == torch.int32
        assert longest == query_edges.diff().max()
        assert enable_gqa or key.shape == query.shape or torch.__version__ < "2.12"
        calls.append(window_size)
        return varlen_by_formula(query, key, value, query_edges, key_edges, scale=scale, window_size=window_size)

    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    monkeypatch.setattr(varlen, "_runs_on", lambda device: True)
    return calls


def test_a_window_of_four_reaches_three_back(kernel_calls):
    result, _, gradient_error = packed_errors(tiny_model("gemma3_text"), [9, 3], "bf16")
    assert (result.path, set(kernel_calls)) == ("packed", {(3, 0), (-1, 0)})
    assert gradient_error < 0.02  # A few roundings of 2^-8.


@pytest.mark.parametrize(
    ("dtype", "size", "asked"),
    [(torch.float32, 8, {}), (torch.bfloat16, 12, {}), (torch.bfloat16, 264, {})]
    + [(torch.bfloat16, 200, {"dropout": 0.1})]
    + [(torch.bfloat16, 8, asked) for asked in ({"softcap": 5.0}, {"s_aux": torch.zeros(2)})],
)
def test_what_the_kernel_cannot_do_goes_to_the_groups(kernel_calls, dtype, size, asked):
    x = torch.randn(1, 2, 5, size, dtype=dtype)
    metadata = AttentionMetadata(np.array([3, 2]), torch.tensor([0, 3, 5], dtype=torch.int32))
    output, _ = packed_attention(torch.nn.Identity(), x, x, x, attention_metadata=metadata, **asked)
    assert (output.shape, kernel_calls) == ((1, 5, 2, size), [])


def test_an_encoders_window_reaches_both_ways(kernel_calls):
    result = probe(tiny_encoder("modernbert"), ENCODER, "tiny", "bf16", BatchLayout(99), 60).result
    assert (result.path, set(kernel_calls)) == ("packed", {(3, 3), (-1, -1)})


def test_cross_attention_has_the_boundaries_of_both_sides(kernel_calls):
    result = probe(tiny_translator(), ENCODER_DECODER, "tiny", "bf16", BatchLayout(99, few_sizes=True), 60).result
    assert (result.path, set(kernel_calls)) == ("packed", {(-1, 0), (-1, -1)})


def test_a_window_of_zero_is_no_window(kernel_calls):
    x = torch.randn(1, 2, 5, 8, dtype=torch.bfloat16)
    metadata = AttentionMetadata(np.array([5]), torch.tensor([0, 5], dtype=torch.int32))
    packed_attention(torch.nn.Identity(), x, x, x, attention_metadata=metadata, sliding_window=0)
    assert kernel_calls == [(-1, 0)]


def test_a_gpu_makes_a_few_calls_however_many_the_sequences():
    lengths = np.arange(2000, 0, -1)
    groups = AttentionMetadata(lengths, torch.empty(0, device="meta")).groups
    assert [width for _, width in groups.shapes] == [2000, 999, 499, 249, 124, 61]
