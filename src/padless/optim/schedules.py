"""The rate, and the damping, at each step."""

import math

from padless.config.options import OptimizerOptions

COSINE_FLOOR = 0.1


def learning_rate(step: int, options: OptimizerOptions, steps: int) -> float:
    """Steps count from 1, and none has rate 0, which would spend its data on nothing (as transformers' first does)."""
    assert options.lr is not None
    peak, top = options.lr, max(options.warmup_steps or 0, 1)  # `top` is the step that has the peak rate.
    if options.schedule == "inverse-sqrt":
        return peak * min(1, step / top) * min(1, math.sqrt((options.decay_steps or top) / step))
    if step <= top:
        return peak * step / top
    match options.schedule:
        case "cosine":
            wave = (1 + math.cos(math.pi * (step - top) / (steps - top))) / 2
            return peak * (COSINE_FLOOR + (1 - COSINE_FLOOR) * wave)
        case "linear":
            return peak * (steps + 1 - step) / (steps + 1 - top)
        case "constant" | "plateau":
            return peak
        case "wsd":
            return peak * min(1, (steps + 1 - step) / (min(options.decay_steps or 0, steps - top) + 1))
    return _polynomial(step, peak, options.end_lr, options.power, options.decay_steps or steps)


def damping(step: int, options: OptimizerOptions) -> float:
    """THOR's."""
    assert options.damping and options.damping_steps
    return _polynomial(step, options.damping, options.end_damping, options.damping_power, options.damping_steps)


def _polynomial(step: int, first: float, last: float | None, power: float | None, steps: int) -> float:
    """It falls from the run's first step, as BERT's does, so the rate drops at once where warm-up ends."""
    assert last is not None and power is not None
    return last + (first - last) * (1 - min(step - 1, steps) / steps) ** power
