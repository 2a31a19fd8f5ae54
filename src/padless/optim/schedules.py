"""The learning rate, and THOR's damping, at each step."""

import math

from padless.config.options import OptimizerOptions

COSINE_FLOOR = 0.1


def learning_rate(step: int, options: OptimizerOptions, steps: int) -> float:
    """Return the learning rate of this step, of a run of so many `steps`.

    Steps count from 1. None gets a learning rate of 0, which would waste its data, as transformers' first step does.
    """
    assert options.lr is not None
    peak = options.lr
    peak_step = max(options.warmup_steps or 0, 1)
    if options.schedule == "inverse-sqrt":
        return peak * min(1, step / peak_step) * min(1, math.sqrt((options.decay_steps or peak_step) / step))
    if step <= peak_step:
        return peak * step / peak_step
    match options.schedule:
        case "cosine":
            wave = (1 + math.cos(math.pi * (step - peak_step) / (steps - peak_step))) / 2
            return peak * (COSINE_FLOOR + (1 - COSINE_FLOOR) * wave)
        case "linear":
            return peak * (steps + 1 - step) / (steps + 1 - peak_step)
        case "constant" | "plateau":
            return peak
        case "wsd":
            decay_steps = min(options.decay_steps or 0, steps - peak_step)
            return peak * min(1, (steps + 1 - step) / (decay_steps + 1))
    return _polynomial(step, peak, options.end_lr, options.power, options.decay_steps or steps)


def damping(step: int, options: OptimizerOptions) -> float:
    """Return THOR's damping at this step."""
    assert options.damping and options.damping_steps
    return _polynomial(step, options.damping, options.end_damping, options.damping_power, options.damping_steps)


def _polynomial(step: int, first: float, last: float | None, power: float | None, steps: int) -> float:
    """Return a value that falls from the run's first step on, as BERT's does: it drops at once where warm-up ends."""
    assert last is not None and power is not None
    return last + (first - last) * (1 - min(step - 1, steps) / steps) ** power
