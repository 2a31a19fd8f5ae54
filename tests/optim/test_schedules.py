import pytest

from padless.config.options import OptimizerOptions
from padless.optim.schedules import learning_rate


def test_polynomial_decay_counts_from_the_first_step_and_then_stays():
    options = OptimizerOptions(lr=1.0, schedule="polynomial", warmup_steps=2, end_lr=0.2, power=2, decay_steps=4)
    expected = [0.5, 1, 0.2 + 0.8 * 0.5**2, 0.2 + 0.8 * 0.25**2, 0.2, 0.2]
    assert [learning_rate(step, options, 6) for step in range(1, 7)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schedule", "warmup_steps", "expected"),
    [
        ("cosine", 2, [0.5, 1, 0.775, 0.325, 0.1]),
        ("cosine", 0, [1, 0.55, 0.1]),
        ("cosine", 0, [1]),
        ("cosine", 3, [1 / 3, 2 / 3, 1]),
        ("cosine", 4, [0.25, 0.5]),
        ("linear", 2, [0.5, 1, 0.75, 0.5, 0.25]),
        ("linear", 0, [1]),
        ("inverse-sqrt", 2, [0.5, 1, (2 / 3) ** 0.5, 0.5**0.5]),
        ("inverse-sqrt", 0, [1, 0.5**0.5]),
        ("constant", 2, [0.5, 1, 1, 1]),
    ],
)
def test_rates_follow_the_formulas(schedule, warmup_steps, expected):
    options = OptimizerOptions(lr=1.0, schedule=schedule, warmup_steps=warmup_steps)
    assert [learning_rate(step, options, len(expected)) for step in range(1, len(expected) + 1)] == pytest.approx(
        expected
    )
