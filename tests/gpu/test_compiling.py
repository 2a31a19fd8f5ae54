"""Over steps of differing lengths, layers and head are compiled once and whole, and attention is one launch a layer."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import padless
from padless.nn import head
from padless.nn.attention.hook import packed_attention
from padless.nn.attention.metadata import AttentionMetadata
from padless.nn.cross_entropy import chunked_cross_entropy
from tests import encoders, translators
from tests.gpu.support import THREE_STEPS
from tests.support import documents, flat, jsonl, relative

STEPS = THREE_STEPS | {"steps": 6, "step_tokens": 150, "micro_tokens": 96, "max_length": 48, "device": "cuda"}
STEPS |= {"optimizer": "adamw", "lr": 0.001, "precision": "bf16"}


def causal(llama, bert):
    lengths = [30, 2, 9, 47, 17, 1, 12, 5, 21, 40, 3, 8, 26, 31, 15] * 2
    return {"model": llama, "data": jsonl("a.jsonl", documents(lengths)), "share_prefixes": False}


def shared(llama, bert):
    """Some micro-batches share nothing, some hold a tree, and some are a trunk or its branches."""
    draws = np.random.default_rng(0)
    prefixes = [draws.integers(5, 40, size).tolist() for size in (20, 60)]
    records = [{"input_ids": prefixes[n % 2] + draws.integers(5, 40, 1 + n % 17).tolist()} for n in range(40)]
    records += [{"input_ids": [n, *draws.integers(5, 40, 40 + n).tolist()]} for n in range(5, 25)]
    return {"model": llama, "data": jsonl("a.jsonl", records), "max_length": 96, "step_tokens": 900}


def masked(llama, bert):
    store = encoders.masked_store(encoders.articles([9, 1, 4, 7, 12]))
    return {"task": "masked", "model": bert, "data": store, "dropout": 0.1}


def translation(llama, bert):
    model = translators.save_translator("start", attention_dropout=0.1)
    store = translators.pair_store(translators.sentences([12, 3, 9, 9, 1, 14, 6, 2] * 3), model)
    return {"task": "translation", "model": model, "data": store, "dropout": 0.1, "label_smoothing": 0.1}


class Compiler(padless.Callback):
    """A back end of `torch.compile` that counts, and notes the counts after each forward pass of training."""

    def __init__(self):
        self.compiled = 0
        self.calls = 0
        self.passes = []  # The micro-batch, the graphs compiled so far, and those that this pass has run.

    def compile(self, graph, _inputs):
        def counted(*inputs):
            self.calls += 1
            return graph(*inputs)

        self.compiled += 1
        return counted

    def on_train_begin(self, trainer):
        packed = trainer.run.model.packed
        packed.register_forward_pre_hook(lambda *_: setattr(self, "calls", 0))
        packed.register_forward_hook(lambda _, inputs, __: self.passes.append((inputs[0], self.compiled, self.calls)))

    def fit(self, options):
        padless.Trainer(out="run", compile=True, callbacks=[self], **STEPS | options).fit()
        batches, compiled, calls = zip(*self.passes, strict=True)
        shapes = [(len(each.input_ids), len(each.lengths), each.max_seqlen, len(each.targets)) for each in batches]
        assert all(len(set(sizes)) > 2 for sizes in zip(*shapes, strict=True))
        return batches, compiled, calls


@pytest.fixture
def compiler(monkeypatch):
    compiler = Compiler()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler.compile))
    head.compiled.cache_clear()
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance("default"):
        yield compiler
    head.compiled.cache_clear()
    torch.compiler.reset()


@pytest.mark.parametrize(("job", "layers"), [(causal, 2), (masked, 2), (translation, 4)])
def test_each_layer_and_the_head_is_one_graph_that_is_compiled_once(job, layers, llama, bert, compiler):
    _, compiled, calls = compiler.fit(job(llama, bert))
    assert len(set(compiled)) == 1
    assert set(calls) == {layers + 1}
    assert not counters["graph_break"]  # So attention is the one kernel, since its groups would break the graph.


@pytest.mark.parametrize("mode", ["selective", "full"])
def test_checkpointed_layers_are_compiled_too(mode, llama, bert, compiler):
    _, compiled, calls = compiler.fit(causal(llama, bert) | {"activation_checkpointing_mode": mode})
    assert (len(set(compiled)), set(calls)) == (1, {3})


def test_with_shared_prefixes_only_trunks_break_a_layer_and_each_form_is_compiled_once(llama, bert, compiler):
    passes = list(zip(*compiler.fit(shared(llama, bert)), strict=True))
    by_form = {}
    for (batch, compiled, calls), (_, compiled_before, _) in zip(passes, [passes[0], *passes], strict=False):
        if batch.closes:
            continue
        form = "plain"
        if batch.opens or (batch.shared and batch.shared.tree.trunk):
            form = "trunk"
        elif batch.shared and batch.shared.offsets.any():
            form = "tree"
        assert form not in by_form or compiled == compiled_before
        by_form.setdefault(form, set()).add(calls)
    assert by_form["plain"] == by_form["tree"] == {3}
    assert min(by_form["trunk"]) > 3


def test_control_layers_that_are_compiled_for_one_shape_are_counted(llama, bert, compiler, monkeypatch):
    compile_module = torch.nn.Module.compile
    monkeypatch.setattr(torch.nn.Module, "compile", lambda layer, dynamic: compile_module(layer, dynamic=False))
    _, compiled, _ = compiler.fit(causal(llama, bert) | {"steps": 2})
    assert len(set(compiled)) > 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 5e-3)])
def test_the_compiled_head_gives_the_loss_and_gradients_of_the_formula(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(head, "LEAST_CHUNK", 7)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((30, 4), (50, 4), (50,))]
    targets = torch.randint(50, (30,))
    logits = 3 * torch.tanh(2 * torch.nn.functional.linear(*leaves) / 3)
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="sum", label_smoothing=0.1)
    hidden, weight, bias = (leaf.cuda() for leaf in leaves)
    linear = head.LinearHead(weight, bias, head.LogitRule(2, 3), dtype, compiled=True)
    found = chunked_cross_entropy(hidden, targets.cuda(), linear, gain=64, label_smoothing=0.1).total
    assert found.item() == pytest.approx(expected.item(), rel=tolerance)
    assert relative(*(flat(torch.autograd.grad(loss, leaves)) for loss in (found, expected))) < tolerance


class Launches(TorchDispatchMode):
    def __init__(self):
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.__name__] += 1
        return operator(*args, **kwargs or {})


def attend_with_dropout(lengths, query, key, value, **asked):
    """All tensors are [tokens, heads, head size]."""
    metadata = AttentionMetadata(np.array(lengths), torch.tensor([0, *np.cumsum(lengths)], dtype=torch.int32).cuda())
    inputs = (x.transpose(0, 1)[None] for x in (query, key, value))
    return packed_attention(torch.nn.Identity(), *inputs, attention_metadata=metadata, dropout=0.25, **asked)[0][0]


def test_dropout_in_attention_costs_the_same_launches_for_any_number_of_sequences():
    counts = []
    for lengths in ([5], list(range(1, 60))):
        x = torch.randn(sum(lengths), 2, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        with Launches() as launches:
            attend_with_dropout(lengths, x, x, x, is_causal=False).sum().backward()
        counts.append(launches.counts)
    assert counts[0] == counts[1]
    assert counts[0]["_flash_attention_forward.default"] == counts[0]["_flash_attention_backward.default"] == 1


@pytest.mark.parametrize(("is_causal", "window"), [(False, None), (True, None), (True, 9), (False, 9)])
def test_that_dropout_drops_its_share_of_the_weights_and_has_their_gradient(is_causal, window):
    lengths = [30, 14, 20]
    torch.manual_seed(0)
    query, key = (torch.randn(64, 2, 64).bfloat16().float().requires_grad_() for _ in range(2))
    identity = torch.eye(64)[:, None].repeat(1, 2, 1)  # As values, so that the output is the weights.
    inputs = (x.cuda().bfloat16() for x in (query, key, identity))
    found = attend_with_dropout(lengths, *inputs, is_causal=is_causal, sliding_window=window).float().cpu()

    sequence = torch.tensor(np.arange(3).repeat(lengths))
    ahead = torch.arange(64) - torch.arange(64)[:, None]
    is_seen = (sequence == sequence[:, None]) & (ahead <= (0 if is_causal else 64)) & (ahead.abs() < (window or 64))
    is_seen = is_seen[:, None].expand(-1, 2, -1)
    weights = (torch.einsum("qhd,khd->qhk", query, key) / 8).masked_fill(~is_seen, -torch.inf).softmax(-1)
    expected = weights * (found != 0) / 0.75
    assert (found[is_seen] == 0).float().mean().item() == pytest.approx(0.25, abs=0.06)
    assert relative(flat([found]), flat([expected])) < 0.01
    gradients = [flat(torch.autograd.grad(output.square().sum(), (query, key))) for output in (found, expected)]
    assert relative(*gradients) < 0.02
