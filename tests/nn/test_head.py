import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from padless.nn import head
from padless.nn.cross_entropy import _fused_cross_entropy_, _LossSettings, chunked_cross_entropy
from padless.nn.head import LinearHead, LogitRule
from tests.support import flat, relative


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "LEAST_CHUNK", 7)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)


def inputs(count=30):
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((count, 4), (50, 4), (50,))]
    return leaves, torch.randint(50, (count,))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("z_loss", "smoothing"), [(0, 0), (0.1, 0), (0, 0.2), (0.1, 0.2)])
@pytest.mark.parametrize(("scale", "cap"), [(1, None), (0.25, None), (1, 3), (2, 3)])
def test_loss_and_gradients_equal_the_formula_in_double_precision(scale, cap, dtype, tolerance, z_loss, smoothing):
    leaves, targets = inputs()
    logits = F.linear(*(leaf.double() for leaf in leaves)) * scale
    logits = cap * torch.tanh(logits / cap) if cap else logits
    expected = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    expected = expected + z_loss * logits.logsumexp(1).square().sum()
    linear = LinearHead(*leaves[1:], LogitRule(scale, cap), dtype)
    found = chunked_cross_entropy(leaves[0], targets, linear, z_loss=z_loss, label_smoothing=smoothing).total
    assert found.item() == pytest.approx(expected.item(), rel=tolerance)
    for ours, theirs in zip(*(torch.autograd.grad(loss / 7, leaves) for loss in (found, expected)), strict=True):
        assert relative(ours, theirs) < tolerance


@pytest.mark.parametrize(("z_loss", "smoothing", "cap"), [(0, 0, None), (0.1, 0.2, None), (0.1, 0.2, 3)])
def test_the_form_that_is_compiled_equals_the_formula(z_loss, smoothing, cap):
    (hidden, weight, bias), targets = inputs()
    logits = (hidden @ weight.T).detach()
    scores = (2 * (logits.double() + bias)).detach().requires_grad_()
    capped = cap * torch.tanh(scores / cap) if cap else scores
    expected = F.cross_entropy(capped, targets, reduction="none", label_smoothing=smoothing)
    expected = expected + z_loss * capped.logsumexp(1).square()
    settings = _LossSettings(torch.tensor(8.0), z_loss, smoothing, computes_gradients=True)
    losses, penalties = _fused_cross_entropy_(logits, targets, bias.detach(), LogitRule(2, cap), settings)
    assert relative(losses, F.cross_entropy(capped.detach(), targets, reduction="none")) < 1e-6
    assert relative(losses + penalties, expected.detach()) < 1e-6
    assert relative(logits, torch.autograd.grad(8 * expected.sum(), scores)[0]) < 1e-6


@pytest.mark.slow
def test_compiled_it_gives_the_eager_result_and_allocates_nothing_as_large_as_the_logits():
    from torch._inductor.utils import run_and_get_code

    settings = _LossSettings(None, z_loss=0.0, label_smoothing=0.1, computes_gradients=True)

    def results(count, function):
        (hidden, weight, bias), targets = inputs(count)
        logits = (hidden @ weight.T).detach()
        return flat([*function(logits, targets, bias.detach(), LogitRule(), settings), logits])

    def compiled(logits, targets, *others):
        return head.run_compiled(_fused_cross_entropy_, (logits, targets), *others)

    found, (code,) = run_and_get_code(lambda: [results(count, compiled) for count in (30, 17)])
    assert set(re.findall(r"empty_strided_cpu\(\(\w+, (\w*)\)", code)) == {"1"}  # Each is [rows, 1].
    for count, ours in zip((30, 17), found, strict=True):
        assert relative(ours, results(count, _fused_cross_entropy_)) < 1e-6


def test_a_confident_target_keeps_its_gradient_in_bf16():
    hidden, weight = torch.ones(1, 1, requires_grad=True), torch.tensor([[8.0], [0.0]])
    chunked_cross_entropy(hidden, torch.tensor([0]), LinearHead(weight, dtype=torch.bfloat16)).total.backward()
    assert hidden.grad.item() == pytest.approx(-8 * torch.sigmoid(torch.tensor(-8.0)).item(), rel=1e-2)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.size = max(self.size, *(tensor.numel() for tensor in tree_leaves(result)))
        return result


def test_no_tensor_is_larger_than_a_chunk_of_logits():
    leaves, targets = inputs(count=70)
    with Largest() as largest:
        chunked_cross_entropy(leaves[0], targets, LinearHead(*leaves[1:], LogitRule(cap=3))).total.backward()
    assert largest.size == 7 * 50
