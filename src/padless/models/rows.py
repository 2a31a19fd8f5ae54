"""Rows of the embedding and the head that no training has reached: new tokens', and those that a base model left."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Llama 3's reserved rows are all but zero. SmolLM2's have been moved by the head alone, all alike: the cosine of
# <|im_end|> to its nearest row is 0.9999 in the base model, and 0.991 once it has been tuned.
FAINT, ALIKE = 0.05, 0.999
SPREAD = 0.25  # Of a new row about the mean, as a share of the other rows'. Enough to tell new tokens apart.


def _tables(model: Any) -> list[Tensor]:
    weights = (model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    return list({id(weight): weight for weight in weights}.values())


@torch.no_grad()
def blank_rows(model: Any, ids: Sequence[int]) -> list[int]:
    """Those of `ids` that are near zero, or a twin of another row, in either table."""
    if not ids:
        return []
    found = torch.zeros(len(ids), dtype=torch.bool)
    for table in (table.float() for table in _tables(model)):
        norms, rows = table.norm(dim=1), list(ids)
        cosines = F.normalize(table[rows]) @ table.T / norms.clamp(min=1e-12)
        is_faint = norms[rows] < FAINT * norms.median()
        has_twin = (cosines > ALIKE).sum(1) > 1
        found |= (is_faint | has_twin).cpu()
    return [number for number, is_blank in zip(ids, found, strict=True) if is_blank]


@torch.no_grad()
def start_rows(model: Any, ids: Sequence[int]) -> None:
    """Near the mean of the others, so that at first the model neither favours these tokens nor is upset by them."""
    draws, rows = torch.Generator().manual_seed(0), list(ids)
    for table in _tables(model):
        is_other = torch.ones(len(table), dtype=torch.bool, device=table.device)
        is_other[rows] = False
        spread, mean = torch.std_mean(table[is_other].float(), 0)
        noise = torch.randn(len(rows), len(mean), generator=draws).to(table.device)
        table[rows] = (mean + SPREAD * spread * noise).to(table.dtype)
