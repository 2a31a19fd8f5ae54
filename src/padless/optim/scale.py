"""The loss scale, which keeps small gradients from vanishing in fp16.

It lives on the host, since `torch.amp.GradScaler` would wait for the device once more in every step.
"""

from dataclasses import dataclass

from padless.config.options import LossScaleOptions, Precision

DEFAULT_SCALE = 65536.0


@dataclass(frozen=True)
class LossScale:
    """It falls by `factor` at an overflow, and rises by it after `window` steps without one."""

    value: float = 1.0
    factor: float = 1.0  # 1 holds it fixed.
    window: int = 1
    clean_steps: int = 0  # Since it last changed.

    @property
    def can_fall(self) -> bool:
        return self.factor > 1 and self.value > 1

    def after(self, *, overflow: bool) -> "LossScale":
        """Return the scale of the next step."""
        if overflow:
            return LossScale(max(1.0, self.value / self.factor), self.factor, self.window)
        if self.clean_steps + 1 >= self.window:
            return LossScale(min(2.0**64, self.value * self.factor), self.factor, self.window)
        return LossScale(self.value, self.factor, self.window, self.clean_steps + 1)


def loss_scale(options: LossScaleOptions, precision: Precision, saved: LossScale) -> LossScale:
    """Return the scale that a run starts with. A dynamic one goes on from a `saved` dynamic one."""
    if options.initial is None and precision != "fp16":
        return LossScale()
    initial = options.initial or DEFAULT_SCALE
    if options.fixed:
        return LossScale(initial, factor=1.0, window=options.window)
    if saved.factor == 1:
        return LossScale(initial, options.factor, options.window)
    return LossScale(saved.value, options.factor, options.window, saved.clean_steps)
