"""Rows of the embedding and the head that no training has reached: new tokens', and those that a base model left."""

from collections.abc import Sequence
from itertools import compress

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from padless.models.heads import vocabulary_tables
from padless.models.lazy import read

# Llama 3's reserved rows are all but zero. SmolLM2's have been moved by the head alone, all alike: the cosine of
# <|im_end|> to its nearest row is 0.9999 in the base model, and 0.991 once it has been tuned.
FAINT = 0.05  # A share of the median norm.
ALIKE = 0.999  # A cosine.
SPREAD = 0.25  # Of a new row about the mean, as a share of the other rows'. Enough to tell new tokens apart.


def _tables(model: PreTrainedModel) -> list[Tensor]:
    """Return the weights of the embedding and, unless it is tied to that, of the head."""
    weights = [table.weight for table in vocabulary_tables(model)]
    return list({id(weight): weight for weight in weights}.values())


@torch.no_grad()
def blank_rows(model: PreTrainedModel, ids: Sequence[int]) -> list[int]:
    """Return those of `ids` whose row is near zero, or a twin of another row, in the embedding or the head."""
    if not ids:
        return []
    rows = list(ids)
    is_blank = torch.zeros(len(rows), dtype=torch.bool)
    for weight in _tables(model):
        table = read(weight).float()
        norms = table.norm(dim=1)
        cosines = F.normalize(table[rows]) @ table.T / norms.clamp(min=1e-12)  # [ids, vocabulary]
        is_faint = norms[rows] < FAINT * norms.median()
        has_twin = (cosines > ALIKE).sum(1) > 1  # One match is the row itself.
        is_blank |= (is_faint | has_twin).cpu()
    return list(compress(rows, is_blank.tolist()))


@torch.no_grad()
def start_rows(model: PreTrainedModel, ids: Sequence[int]) -> None:
    """Set these rows near the mean of the others, so that their tokens are at first neither favored nor disruptive."""
    generator = torch.Generator().manual_seed(0)
    rows = list(ids)
    for table in _tables(model):
        is_other = torch.ones(len(table), dtype=torch.bool, device=table.device)
        is_other[rows] = False
        spread, mean = torch.std_mean(read(table)[is_other].float(), 0)
        noise = torch.randn(len(rows), len(mean), generator=generator).to(table.device)
        table[rows] = (mean + SPREAD * spread * noise).to(table.dtype)
