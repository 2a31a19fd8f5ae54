"""What a run carries beside its tensors."""

import math
from dataclasses import dataclass, field
from typing import Any

from padless.errors import UserError
from padless.optim.scale import LossScale

MOST_FAILURES_IN_A_ROW = 5


@dataclass
class TrainerState:
    """The run's random draws, and its place in a store, follow from `step`."""

    step: int = 0  # The last that finished.
    loss_scale: LossScale = field(default_factory=LossScale)
    skipped_steps: int = 0
    failures: int = 0  # Skipped steps in a row that a lower loss scale would not have helped.
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    milestones: list[int] = field(default_factory=list)  # The steps of the checkpoints that are kept for good.
    stream: dict[str, Any] | None = None  # The place in a stream.

    def finish_step(self, loss: float, next_scale: LossScale, *, was_skipped: bool) -> None:
        is_overflow = math.isfinite(loss) and self.loss_scale.can_fall
        self.step += 1
        self.loss_scale = next_scale
        if was_skipped:
            self.skipped_steps += 1
        self.failures = self.failures + 1 if was_skipped and not is_overflow else 0

    def check_divergence(self, total_steps: int) -> None:
        """Stop a run whose steps keep failing, or that would end on weights that cannot be trusted."""
        ends_badly = self.step == total_steps and (self.failures >= 2 or self.skipped_steps == total_steps)
        if self.failures == MOST_FAILURES_IN_A_ROW or ends_badly:
            raise UserError(
                f"Step {self.step}: the loss or its gradient has not been finite for {self.failures or total_steps} "
                "steps. No model was saved, and any checkpoints are intact. Lower --lr (in a fork, --from-checkpoint); "
                "in fp16, lower --loss-scale or try --precision bf16 or fp32."
            )
