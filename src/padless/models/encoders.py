"""A stock masked model with BERT's pooler and next-sentence head, under BERT's names.

Every model gets both, so that those of its source are never lost. Where they are neither there nor asked for, they
are all zeros, and are left out of the saved model. A model whose body has a pooler of another form gets neither.
"""

from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from torch import nn

from padless.errors import UserError

_PARTS = {"pooler": ".pooler.dense.", "next-sentence head": "cls.seq_relationship."}


@cache
def with_pair_head(stock: type) -> Any:
    from transformers.models.bert.modeling_bert import BertPooler

    def construct(self: Any, config: Any) -> None:
        stock.__init__(self, config)  # type: ignore[misc]
        body, text = self.base_model, config.get_text_config()
        if hasattr(body, "pooler_activation") or isinstance(getattr(body, "pooler", None), nn.Linear):
            return
        body.pooler = BertPooler(text)
        self.cls = getattr(self, "cls", nn.Module())
        self.cls.seq_relationship = nn.Linear(text.hidden_size, 2)

    # transformers looks a class up by its name and its module.
    return type(stock.__name__, (stock,), {"__init__": construct, "__module__": stock.__module__})


def pair_head(model: Any) -> Any:
    """From [sequences, tokens, hidden] to two logits for each sequence. None if the model has none."""
    parts = getattr(model.base_model, "pooler", None), getattr(getattr(model, "cls", None), "seq_relationship", None)
    return nn.Sequential(*parts) if all(parts) else None  # type: ignore[arg-type]


@torch.no_grad()
def start_pair_head(model: Any, missing: Collection[str], *, wanted: bool) -> list[str]:
    """Fill in the parts whose weights are `missing`, and name them."""
    if wanted and not pair_head(model):
        raise UserError(
            f"{type(model).__name__} has no place for BERT's next-sentence head. Leave out --next-sentence."
        )
    fresh = [part for part, mark in _PARTS.items() if any(mark in name for name in missing)]
    for name, weight in model.named_parameters():
        if any(_PARTS[part] in name for part in fresh):
            is_drawn = wanted and weight.ndim > 1
            weight.normal_(0, getattr(model.config, "initializer_range", 0.02)) if is_drawn else weight.zero_()
    return fresh


def is_of_pair_head(name: str) -> bool:
    return any(mark in name for mark in _PARTS.values())


def drop_blank_pair_head(model: Any) -> None:
    if head := pair_head(model):
        for part, (owner, name) in zip(
            head, ((model.base_model, "pooler"), (model.cls, "seq_relationship")), strict=True
        ):
            if not any(weight.any() for weight in part.parameters()):
                setattr(owner, name, None)


def first_position(model: Any) -> int:
    """The RoBERTa family counts from after its padding id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    return 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
