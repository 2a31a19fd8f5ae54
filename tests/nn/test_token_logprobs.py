"""A loss may be any function of the targets' log-probabilities, which equal the transformers model's own."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.models.kinds import DECODER, ENCODER_DECODER
from padless.models.probing.probe import probe
from padless.nn import head
from padless.nn.head import LinearHead, LogitRule, map_logits
from padless.planning.host_batch import HostBatch
from tests.support import VOCABULARY, flat, gradient, relative, tiny_model
from tests.translators import PAD, hold_still, tiny_translator

LENGTHS = np.array([20, 17, 9, 2])


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "LEAST_CHUNK", 7)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)


def nonlinear_loss(by_target, by_sequence):
    """Its gradient differs for each target, and depends on the other sequences."""
    return by_target.sin().sum() + F.logsigmoid(0.05 * by_sequence.diff()).sum()


def packed_loss(packed, batch):
    by_target = packed.run(batch).token_logprobs()
    by_sequence = packed.sum_by_sequence(batch, by_target)
    return {"loss": nonlinear_loss(by_target, by_sequence), "by_target": by_target, "by_sequence": by_sequence}


def hf_logprobs(model, sequence):
    labels = torch.from_numpy(sequence.labels)
    if sequence.source:
        logits = model(input_ids=torch.from_numpy(sequence.source.ids)[None], labels=labels[None]).logits[0]
    else:
        logits = model(input_ids=torch.from_numpy(sequence.ids)[None], use_cache=False).logits[0]
    is_target = labels != -100
    return logits[is_target].log_softmax(1).gather(1, labels[is_target, None])[:, 0]


def compare(model, kind=DECODER, few_sizes=False):
    """Assert that values and gradients are those of each sequence alone. Return the probe's result."""
    sequences = kind.random_batch(model, LENGTHS, np.random.default_rng(1))
    model.set_attn_implementation("eager")
    alone = [hf_logprobs(model, sequences[number : number + 1]) for number in range(len(LENGTHS))]
    by_target = torch.cat(alone)
    by_sequence = torch.stack([values.sum() for values in alone])
    nonlinear_loss(by_target, by_sequence).backward()
    hold_still(model)
    expected_gradient = gradient(model)

    probed = probe(model, kind, "tiny", "fp32", BatchLayout(99, few_sizes=few_sizes), 60)
    sums = probed.packed(collate(sequences, {}, probed.layout, model.device), packed_loss)
    sums["loss"].backward()
    assert relative(flat([sums["by_target"]]), flat([by_target])) < 1e-6
    assert relative(flat([sums["by_sequence"]]), flat([by_sequence])) < 1e-6
    assert relative(gradient(model), expected_gradient) < 1e-5
    return probed.result


@pytest.mark.parametrize("architecture", ["llama", "granite", "gemma2", "phi"])  # Tied; a scale; a cap; a bias.
def test_a_packed_model_gives_its_own_log_softmax(architecture):
    model = tiny_model(architecture)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    result = compare(model)
    assert (result.path, result.chunked_head) == ("packed", True)


def test_a_filler_adds_to_no_sequence():
    assert compare(tiny_model(), few_sizes=True).path == "packed"


def test_a_padded_model_gives_its_own_log_softmax():
    assert compare(tiny_model("rwkv")).path == "padded"


def test_a_head_that_cannot_be_chunked_gives_its_own_log_softmax():
    model = tiny_model()
    model.lm_head.__class__ = type("OwnLinear", (torch.nn.Linear,), {})
    assert not compare(model).chunked_head


def test_the_trained_rows_of_a_frozen_head_get_their_gradient():
    peft = pytest.importorskip("peft")
    rows = {"embed_tokens": list(range(0, VOCABULARY, 3))}
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, trainable_token_indices=rows)
    model = peft.get_peft_model(tiny_model(), config).get_base_model().eval()
    with torch.no_grad():  # As after some training, they differ from the frozen weight's rows.
        model.lm_head.token_adapter.trainable_tokens_delta["default"].mul_(2)
    assert compare(model).chunked_head


def test_marian_keeps_its_offset_and_its_padding_row_gets_no_gradient():
    model = tiny_translator()
    assert model.config.pad_token_id == PAD
    assert compare(model, ENCODER_DECODER).path == "packed"


def test_control_a_head_without_its_cap_fails_the_comparison(monkeypatch):
    monkeypatch.setattr(LogitRule, "apply", lambda self, logits: logits)
    with pytest.raises(AssertionError):
        compare(tiny_model("gemma2"))


def test_a_micro_batch_without_targets_gives_every_weight_a_gradient_of_zero():
    model = tiny_model()
    probed = probe(model, DECODER, "tiny", "fp32", BatchLayout(99), 60)
    sequences = HostBatch.shifted(np.arange(5), np.zeros(5, bool), np.array([3, 2]))
    sums = probed.packed(collate(sequences, {}, probed.layout, model.device), packed_loss)
    sums["loss"].backward()
    assert (sums["by_target"].tolist(), sums["by_sequence"].tolist()) == ([], [0, 0])
    assert not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
def test_map_logits_equals_the_formula_and_tells_each_chunk_its_place(dtype, tolerance):
    torch.manual_seed(0)
    hidden, weight, bias = leaves = [torch.randn(shape, requires_grad=True) for shape in ((30, 4), (50, 4), (50,))]
    teacher = torch.randn(30, 50).softmax(1)
    chunks = []

    def divergence(logits, chunk):
        chunks.append(chunk)
        return (teacher[chunk] * logits.log_softmax(1)).sum(1)

    mapped = map_logits(hidden, LinearHead(weight, bias, LogitRule(2, 3), dtype), divergence)
    assert len(chunks) == 5
    logits = 3 * torch.tanh(2 * F.linear(hidden.double(), weight.double(), bias.double()) / 3)
    expected = divergence(logits, slice(None))
    assert relative(flat([mapped]), flat([expected])) < tolerance
    gradients = [flat(torch.autograd.grad(values.square().sum(), leaves)) for values in (mapped, expected)]
    assert relative(*gradients) < tolerance


@pytest.mark.parametrize("is_chunked", [True, False])
def test_no_logits_are_kept_for_the_backward_pass_unless_the_head_cannot_be_chunked(is_chunked):
    model = tiny_model("gemma2")
    probed = probe(model, DECODER, "tiny", "fp32", BatchLayout(99), 60)
    if not is_chunked:
        probed.packed.rule = None
    batch = collate(DECODER.random_batch(model, LENGTHS, np.random.default_rng(1)), {}, probed.layout, model.device)
    kept_logits = []

    def note(tensor):
        if tensor.shape[-1:] == (VOCABULARY,) and tensor.data_ptr() != model.lm_head.weight.data_ptr():
            kept_logits.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        probed.packed(batch, packed_loss)
    assert bool(kept_logits) != is_chunked
