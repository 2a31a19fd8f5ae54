"""Norms of many tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor


def squared_norms(tensors: Sequence[Tensor]) -> Tensor:
    """Return [len(tensors)]: the square of each one's Euclidean norm."""
    if tensors[0].is_cpu:
        # There torch's own norm runs in one thread, and is off in the third digit on an embedding's size.
        return torch.stack([flat.dot(flat) for flat in map(torch.ravel, tensors)])
    return torch.stack(torch._foreach_norm(list(tensors))).square()
