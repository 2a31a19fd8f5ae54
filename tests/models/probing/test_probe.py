"""Standing test 1: packed equals alone, and a model for which it does not is never packed."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.errors import UserError
from padless.models.kinds import DECODER
from padless.models.layers import checkpoint_activations
from padless.models.probing import probe as probing
from padless.models.probing.measure import probe_loss
from padless.models.probing.probe import probe
from padless.nn.attention import grouped, hook
from padless.nn.attention.metadata import AttentionMetadata
from padless.nn.attention.settings import AttentionSettings
from padless.nn.head import LogitRule
from padless.planning.host_batch import HostBatch
from tests.support import OWN_ATTENTION, PACKED, PADDED, packed_errors, tiny_model

LENGTHS = [40, 37, 13, 9, 9, 3, 2]


def probe_result(model, max_length=256, precision="fp32", require_packed=False):
    return probe(model, DECODER, "tiny", precision, BatchLayout(4096), max_length, require_packed=require_packed).result


@pytest.mark.parametrize("kind", PACKED | OWN_ATTENTION | PADDED)
def test_together_equals_alone_on_a_path_that_also_holds_in_bf16(kind):
    def probed():
        found = probe(model, DECODER, "tiny", "bf16", BatchLayout(4096), 256)
        found.packed.precision = "fp32"
        return found

    model = tiny_model(kind)
    found, loss_error, gradient_error = packed_errors(model, LENGTHS, probed=probed)
    assert found.path == ("padded" if kind in PADDED else "packed"), found.reason
    assert found.chunked_head
    assert loss_error < 1e-6
    assert gradient_error < 1e-5


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_sequences_longer_than_a_block_of_queries(kind, monkeypatch):
    monkeypatch.setattr(grouped, "QUERY_BLOCK", 16)
    found, loss_error, gradient_error = packed_errors(tiny_model(kind), LENGTHS)
    assert (found.path, loss_error < 1e-6, gradient_error < 1e-5) == ("packed", True, True)


def test_a_filler_changes_nothing():
    found, loss_error, gradient_error = packed_errors(tiny_model("gpt2"), LENGTHS, few_sizes=True)
    assert (found.path, loss_error < 1e-6, gradient_error < 1e-5) == ("packed", True, True)


def test_boundaries_reach_the_recomputation():
    model = tiny_model("gemma3_text")

    def checkpointed():
        probed = probe(model, DECODER, "tiny", "fp32", BatchLayout(4096), 256, require_packed=True)
        checkpoint_activations(model.train())
        model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
        return probed

    calls = []
    _, loss_error, gradient_error = packed_errors(model, LENGTHS, probed=checkpointed)
    assert (len(calls), loss_error < 1e-6, gradient_error < 1e-5) == (2, True, True)


def _one_sequence(monkeypatch):
    monkeypatch.setattr(
        AttentionMetadata, "of", lambda batch, _: AttentionMetadata(batch.lengths.sum(keepdims=True), batch.cu_seqlens)
    )


def _forget(name):
    def without_it(*given, **named):
        return replace(AttentionSettings(*given, **named), **{name: None})

    return lambda patch: patch.setattr(hook, "AttentionSettings", without_it)


BROKEN = {
    "no boundaries": ("llama", _one_sequence),
    "no window": ("mistral", _forget("window")),
    "no soft cap": ("gemma2", _forget("softcap")),
    "no sinks": ("gpt_oss", _forget("sinks")),
}


@pytest.mark.parametrize("fault", BROKEN)
@pytest.mark.usefixtures("no_grouped_modules")
def test_control_a_broken_attention_fails_the_comparison_and_the_probe(fault, monkeypatch):
    kind, breaks = BROKEN[fault]
    breaks(monkeypatch)
    assert probe_result(tiny_model(kind)).path == "padded"
    monkeypatch.setattr(probing, "TOLERANCE", np.inf)
    monkeypatch.setattr(probing, "leaks", lambda *_: False)
    found, _, gradient_error = packed_errors(tiny_model(kind), LENGTHS)
    assert (found.path, gradient_error > 1e-4) == ("packed", True)


@pytest.mark.parametrize("kind", ["granite", "cohere", "gemma2"])
def test_control_a_head_without_the_models_scale_or_cap_is_refused(kind, monkeypatch):
    monkeypatch.setattr(probing, "logit_rule", lambda model: LogitRule())
    with pytest.raises(UserError, match="cannot be trained exactly"):
        probe_result(tiny_model(kind))


@pytest.mark.parametrize("kind", ["llama", "rwkv"])
def test_changing_one_sequence_never_moves_the_next(kind):
    model = tiny_model(kind, use_cache=True)
    probed = probe(model, DECODER, "tiny", "fp32", BatchLayout(64), 256, require_packed=False)

    def loss(ids, trained, lengths):
        batch = collate(
            HostBatch.shifted(np.array(ids), np.array(trained, bool), np.array(lengths)),
            {},
            probed.layout,
            model.device,
        )
        return probed.packed(batch, probe_loss)["loss"].item()

    for training in (True, False):
        probed.packed.train(training)
        first, changed = (loss([*a, 8, 9], [0, 0, 0, 1, 1], [3, 2]) for a in ([5, 6, 7], [50, 60, 70]))
        assert first == changed == pytest.approx(loss([8, 9], [1, 1], [2]), rel=1e-6)


@pytest.mark.usefixtures("no_grouped_modules")
def test_a_model_that_swallows_the_boundaries_is_named():
    class Swallowing(transformers.LlamaForCausalLM):
        def forward(self, input_ids, attention_mask=None, position_ids=None, **ignored):
            return super().forward(input_ids, attention_mask, position_ids, use_cache=False)

    model = tiny_model()
    model.__class__ = Swallowing
    with pytest.raises(UserError, match=r"tiny: cannot be packed: the boundaries .* do not reach"):
        probe_result(model, require_packed=True)


@pytest.mark.usefixtures("no_grouped_modules")
def test_a_leak_far_below_the_tolerance_is_found():
    model = tiny_model()
    model.model.layers[0].mlp.register_forward_hook(lambda _, given, output: output + 1e-9 * given[0].cumsum(1))
    assert "would read another" in probe_result(model).reason


def test_a_faint_leak_through_a_second_call_of_the_embedding_is_found():
    model, seen = tiny_model(), []
    model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["input_ids"]), with_kwargs=True)
    model.model.norm.register_forward_hook(lambda *call: call[2] + 1e-9 * model.model.embed_tokens(seen[-1]).cumsum(1))
    assert "would read another" in probe_result(model).reason


@pytest.mark.usefixtures("no_grouped_modules")
def test_an_unknown_attention_argument_is_a_failure():
    model = tiny_model()
    attention = model.model.layers[1].self_attn
    attention.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"tilt": 2.0}), with_kwargs=True)
    assert "`tilt`" in probe_result(model).reason


@pytest.mark.usefixtures("no_grouped_modules")
def test_a_wide_window_that_only_the_mask_knows_is_found_when_sequences_can_cross_it():
    def model():
        built = tiny_model("qwen2", use_sliding_window=True, sliding_window=100, max_window_layers=0)
        for layer in built.model.layers:
            layer.self_attn.sliding_window = None
        return built

    assert probe_result(model(), max_length=256).path == "padded"
    assert probe_result(model(), max_length=100).path == "packed"


def test_a_wide_window_is_as_it_was_after_the_probe():
    model = tiny_model("gemma3_text", sliding_window=30)
    found, _, gradient_error = packed_errors(model, LENGTHS)
    assert (found.path, gradient_error < 1e-5, model.config.sliding_window) == ("packed", True, 30)


def test_a_head_with_a_rule_of_its_own_keeps_the_stock_logits():
    model = tiny_model()
    stock = model.forward

    def bent(**inputs):
        output = stock(**{name: value for name, value in inputs.items() if name != "labels"})
        output.logits = output.logits + output.logits.sin()
        if "labels" in inputs:
            output["loss"] = torch.nn.functional.cross_entropy(output.logits[0, :-1], inputs["labels"][0, 1:])
        return output

    model.forward = bent
    found, loss_error, gradient_error = packed_errors(model, LENGTHS)
    assert (found.path, found.chunked_head, loss_error < 1e-6, gradient_error < 1e-5) == ("packed", False, True, True)
