"""The chunked KL divergence, against its formula and TRL's loss on whole logits."""

import pytest
import torch
import torch.nn.functional as F

from padless.nn import head
from padless.nn.divergence import FIGURES, DivergenceSettings, divergence
from padless.nn.head import LinearHead, LogitRule
from tests.nn.test_head import Largest, inputs
from tests.support import relative

SETTINGS = [
    DivergenceSettings(),
    DivergenceSettings("reverse"),
    DivergenceSettings("forward", 2.0, 0.3),
    DivergenceSettings("reverse", 0.5, 0.0),
    DivergenceSettings("reverse", 1.0, 0.3),
]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "LEAST_CHUNK", 7)
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1)


def teacher_of(count, vocab_size=50):
    return torch.randn(count, 6), torch.randn(vocab_size, 6), torch.randn(vocab_size)


def plain_loss(logits, teacher_logits, targets, settings):
    """The summed loss, by torch's own functions."""
    log_p, log_q = (F.log_softmax(each / settings.temperature, -1) for each in (logits, teacher_logits))
    pair = (log_p, log_q) if settings.direction == "forward" else (log_q, log_p)
    kl = F.kl_div(*pair, reduction="sum", log_target=True)
    share = settings.cross_entropy_share
    return (1 - share) * settings.temperature**2 * kl + share * F.cross_entropy(logits, targets, reduction="sum")


def check(found, expected, leaves, tolerance):
    assert found.item() == pytest.approx(expected.item(), rel=tolerance)
    for ours, theirs in zip(*(torch.autograd.grad(loss / 7, leaves) for loss in (found, expected)), strict=True):
        assert relative(ours, theirs) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
@pytest.mark.parametrize("rule", [LogitRule(), LogitRule(2, 3)], ids=["plain", "capped"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_loss_and_gradients_equal_the_formula(settings, rule, dtype, tolerance):
    leaves, targets = inputs()
    teacher = teacher_of(len(targets))
    logits = rule.apply(F.linear(*(leaf.double() for leaf in leaves)))
    teacher_logits = 0.5 * F.linear(*(tensor.double() for tensor in teacher))
    teacher_head = LinearHead(*teacher[1:], LogitRule(0.5), dtype)
    linear = LinearHead(*leaves[1:], rule, dtype)
    found = divergence(leaves[0], linear, teacher[0], teacher_head, targets, settings, gain=4.0)
    check(found.total, plain_loss(logits, teacher_logits, targets, settings), leaves, tolerance)


@pytest.mark.parametrize("direction", ["forward", "reverse"])
def test_they_equal_trls_but_for_the_square_of_the_temperature(direction):
    trainer = pytest.importorskip("trl.experimental.gkd").GKDTrainer
    leaves, targets = inputs()
    teacher = teacher_of(len(targets))
    beta = 0 if direction == "forward" else 1
    both = (F.linear(*leaves)[None], F.linear(*teacher)[None])
    expected = 4 * trainer.generalized_jsd_loss(*both, beta=beta, temperature=2.0, reduction="sum")
    settings = DivergenceSettings(direction, 2.0)
    found = divergence(leaves[0], LinearHead(*leaves[1:]), teacher[0], LinearHead(*teacher[1:]), targets, settings)
    check(found.total, expected, leaves, 2e-6)


@pytest.mark.parametrize("has_heads", [(True, False), (False, True), (False, False)], ids=str)
def test_either_side_may_bring_its_logits_in_place_of_a_head(has_heads):
    leaves, targets = inputs()
    teacher = teacher_of(len(targets))
    sides = [
        (tensors[0], LinearHead(*tensors[1:])) if has_head else (F.linear(*tensors), None)
        for tensors, has_head in zip((leaves, teacher), has_heads, strict=True)
    ]
    expected = plain_loss(F.linear(*leaves).double(), F.linear(*teacher).double(), targets, SETTINGS[2])
    check(divergence(*sides[0], *sides[1], targets, SETTINGS[2]).total, expected, leaves, 2e-6)


@pytest.mark.parametrize("vocab_size", [46, 58])
def test_a_teachers_extra_rows_are_left_out_and_its_missing_ones_are_its_least_likely(vocab_size):
    leaves, targets = inputs()
    teacher = teacher_of(len(targets), vocab_size)
    own = F.linear(*teacher).double()
    fitted = torch.cat([own, own.min(1).values[:, None].repeat(1, 4)], 1)[:, :50]
    found = divergence(leaves[0], LinearHead(*leaves[1:]), teacher[0], LinearHead(*teacher[1:]), targets, SETTINGS[1])
    check(found.total, plain_loss(F.linear(*leaves).double(), fitted, targets, SETTINGS[1]), leaves, 2e-6)


@torch.no_grad()
def test_without_gradients_it_gives_each_figure():
    leaves, targets = inputs(400)
    teacher = teacher_of(len(targets))
    logits, teacher_logits = F.linear(*leaves), F.linear(*teacher)
    found = divergence(leaves[0], LinearHead(*leaves[1:]), teacher[0], LinearHead(*teacher[1:]), targets, SETTINGS[2])
    expected = {
        "loss": plain_loss(logits, teacher_logits, targets, SETTINGS[2]),
        "kl": plain_loss(logits, teacher_logits, targets, DivergenceSettings(temperature=2.0)) / 4,
        "cross_entropy": F.cross_entropy(logits, targets, reduction="sum"),
        "teacher_cross_entropy": F.cross_entropy(teacher_logits, targets, reduction="sum"),
        "accuracy": (logits.argmax(1) == targets).sum(),
        "teacher_agreement": (logits.argmax(1) == teacher_logits.argmax(1)).sum(),
    }
    assert found.figures.sum(0).tolist() == pytest.approx([expected[name].item() for name in FIGURES], rel=1e-5)


def test_no_tensor_grows_with_the_targets_times_the_vocabulary():
    leaves, targets = inputs(140)
    teacher = [torch.randn(shape) for shape in ((140, 4), (50, 4))]
    with Largest() as largest:
        heads = (LinearHead(*leaves[1:]), LinearHead(teacher[1]))
        divergence(leaves[0], heads[0], teacher[0], heads[1], targets, SETTINGS[2]).total.backward()
    assert largest.size <= 4 * 7 * 50  # The scratch holds a chunk four times.
