"""What a layer asks of attention."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class AttentionSettings:
    scale: float
    window: int | None = None  # A query sees this many tokens, itself included, and as many ahead unless causal.
    dropout: float = 0.0
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads] A logit that joins each softmax and has no value.
    causal: bool = True
    relative: Tensor | None = None  # [2c + 1, head size] Added to keys and values by their distance, from -c to c.
    bias: Tensor | None = None  # [heads, longest, longest] Added to the scores. It depends on the distance alone.

    @property
    def needs_scores(self) -> bool:
        """Whether the softmax must be explicit, because no fused kernel offers what is asked."""
        return self.softcap is not None or self.sinks is not None or self.relative is not None
