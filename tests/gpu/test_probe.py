"""The probe and the packed models under what only CUDA has: TF32, and a FlashAttention that may be missing."""

import numpy as np
import pytest
import torch

import padless
from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.batching.step import filler_origin
from padless.models.experts import autocast_experts
from padless.models.kinds import DECODER, ENCODER
from padless.models.probing.measure import balance_loss
from padless.models.probing.probe import probe
from padless.nn.attention import varlen
from padless.planning.host_batch import HostBatch
from padless.tasks.registry import find_task
from tests.encoders import tiny_encoder
from tests.gpu.support import fp32_precision
from tests.support import gradient, packed_errors, relative, tiny_model


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_tf32_does_not_fail_the_probe_and_stays_on(precision):
    model = tiny_model(initializer_range=0.2).cuda()
    ids = torch.arange(20, device="cuda")[None]
    gradients = []
    for setting in ("tf32", "ieee"):
        with fp32_precision(setting):
            model(input_ids=ids, labels=ids).loss.backward()
            gradients.append(gradient(model))
    assert relative(*gradients) > 1e-4  # The stock model alone is beyond the probe's tolerance.
    with fp32_precision("tf32"):
        result = probe(model, DECODER, "tiny", precision, BatchLayout(99, few_sizes=True), 256).result
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert (result.path, result.gradient_error < 1e-5) == ("packed", True)


def test_without_flash_attention_a_model_is_packed_by_groups(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: False)
    monkeypatch.setattr(varlen, "varlen_attn", None)
    result, _, gradient_error = packed_errors(tiny_model().cuda(), [9, 3], "bf16")
    assert result.path == "packed"
    assert gradient_error < 0.02  # A few roundings of 2^-8.


def test_wrap_leaves_the_devices_seed_where_a_model_draws_even_without_dropout():
    model = tiny_model().cuda()
    model.model.norm.register_forward_hook(lambda *call: call[2] + 0 * torch.rand((), device="cuda"))
    seed = torch.cuda.get_rng_state()
    padless.wrap(model)
    assert torch.equal(torch.cuda.get_rng_state(), seed)


def test_a_balance_loss_is_the_stock_models_and_experts_run_in_bf16():
    model = tiny_model("qwen3_moe", output_router_logits=True).cuda()
    autocast_experts(model)
    ids = torch.arange(5, 10, device="cuda")[None]
    expected = model(input_ids=ids).aux_loss.item()
    probed = probe(model, DECODER, "tiny", "bf16", BatchLayout(99, few_sizes=True), 256, require_packed=True)
    probed.packed.precision = "fp32"
    sequence = HostBatch.shifted(np.arange(5, 10), np.ones(5, bool), np.array([5]))
    assert balance_loss(probed.packed, sequence, probed.layout) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["roberta", "bert"])  # Without and with a next-sentence head.
def test_a_masked_model_is_packed_and_takes_a_micro_batch_without_pairs(kind):
    model = tiny_encoder(kind).cuda()
    probed = probe(model, ENCODER, "tiny", "fp32", BatchLayout(99, few_sizes=True), 60, require_packed=True)
    counts = {"loss": 1, "next_sentence_loss": 1} if kind == "bert" else {"loss": 1}
    task = find_task("masked")
    filler = HostBatch.shifted(np.zeros(2, np.int64), np.zeros(2, bool), np.array([2]))
    sums = probed.packed(collate(filler, counts, probed.layout, model.device, filler_origin()), task.loss)
    assert [sums[name].item() for name in counts] == [0] * len(counts)
