"""The loss scale, which keeps small gradients from vanishing in fp16."""

from dataclasses import dataclass

import torch
from torch import Tensor

from padless.config.options import LossScaleOptions, Precision

DEFAULT_SCALE = 65536.0
_LARGEST_SCALE = 2.0**64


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


class LossScaler:
    """Moves the scale on the device, by the kernel of `torch.amp.GradScaler`.

    That class itself would read every gradient once more, ask only its own rank's shards, and fall below 1.
    """

    def __init__(self, start: LossScale, device: torch.device) -> None:
        self._start = start
        self._state: tuple[Tensor, ...] = ()  # The value and the clean steps, unless the scale is fixed.
        if start.factor > 1:
            clean_steps = min(start.clean_steps, start.window - 1)  # A resumed run may have a shorter window.
            self._state = (
                torch.full((), start.value, dtype=torch.float32, device=device),
                torch.full((), clean_steps, dtype=torch.int32, device=device),
            )

    @property
    def value(self) -> Tensor | float:
        """The scale of the step that is under way. `update` does not change a tensor that this has given."""
        return self._state[0] if self._state else self._start.value

    def update(self, is_finite: Tensor) -> tuple[Tensor, ...]:
        """Go on to the next step's scale, and return the scalars that `from_numbers` takes."""
        if self._state:
            value, clean_steps = (tensor.clone() for tensor in self._state)
            factor = self._start.factor
            torch._amp_update_scale_(value, clean_steps, (~is_finite).float(), factor, 1 / factor, self._start.window)
            self._state = (value.clamp_(1, _LARGEST_SCALE), clean_steps)
        return self._state

    def from_numbers(self, numbers: list[float]) -> LossScale:
        """Return the scale, given the values of what `update` returned."""
        if not numbers:
            return self._start
        value, clean_steps = numbers
        return LossScale(value, self._start.factor, self._start.window, int(clean_steps))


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
