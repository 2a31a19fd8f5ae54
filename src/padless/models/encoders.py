"""A transformers masked model with BERT's pooler and next-sentence head, under BERT's names.

Every model gets both, so that those of its source are never lost. Where they are neither there nor asked for, they
are all zeros, and are left out of the saved model. A model whose body has a pooler of another form gets neither.
"""

from collections.abc import Collection
from functools import cache

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from padless.errors import UserError

# What the names of each part's weights contain.
_NAME_MARKS = {"pooler": ".pooler.dense.", "next-sentence head": "cls.seq_relationship."}


@cache
def with_pair_head(hf_class: type[PreTrainedModel]) -> type[PreTrainedModel]:
    """Return a subclass of the same name whose models also have a pooler and a next-sentence head."""
    from transformers.models.bert.modeling_bert import BertPooler

    def construct(self: PreTrainedModel, config: PreTrainedConfig) -> None:
        hf_class.__init__(self, config)
        body = self.base_model
        if hasattr(body, "pooler_activation") or isinstance(getattr(body, "pooler", None), nn.Linear):
            return
        text_config = config.get_text_config()
        body.pooler = BertPooler(text_config)
        self.cls = getattr(self, "cls", nn.Module())
        self.cls.seq_relationship = nn.Linear(text_config.hidden_size, 2)

    # transformers looks a class up by its name and its module.
    return type(hf_class.__name__, (hf_class,), {"__init__": construct, "__module__": hf_class.__module__})


def pair_head(model: PreTrainedModel) -> nn.Sequential | None:
    """Return the module from [sequences, tokens, hidden] to [sequences, 2] logits, or None if the model has none."""
    pooler = getattr(model.base_model, "pooler", None)
    classifier = getattr(getattr(model, "cls", None), "seq_relationship", None)
    if pooler is None or classifier is None:
        return None
    return nn.Sequential(pooler, classifier)


@torch.no_grad()
def start_pair_head(model: PreTrainedModel, missing: Collection[str], *, wanted: bool) -> list[str]:
    """Initialize the parts whose weights are `missing`, to zeros unless they are `wanted`. Return their names."""
    if wanted and not pair_head(model):
        raise UserError(
            f"{type(model).__name__} has no place for BERT's next-sentence head. Leave out --next-sentence or, "
            "for a model that you load yourself, use AutoModelForPreTraining."
        )
    fresh_parts = [part for part, mark in _NAME_MARKS.items() if any(mark in name for name in missing)]
    for name, weight in model.named_parameters():
        if not any(_NAME_MARKS[part] in name for part in fresh_parts):
            continue
        if wanted and weight.ndim > 1:
            weight.normal_(0, getattr(model.config, "initializer_range", 0.02))
        else:
            weight.zero_()
    return fresh_parts


def is_of_pair_head(name: str) -> bool:
    """Return whether this is the name of a weight of the pooler or of the next-sentence head."""
    return any(mark in name for mark in _NAME_MARKS.values())


def drop_blank_pair_head(model: PreTrainedModel) -> None:
    """Remove the pooler and the next-sentence head, each if it is all zeros."""
    if not pair_head(model):
        return
    if _is_blank(model.base_model.pooler):
        model.base_model.pooler = None
    if _is_blank(model.cls.seq_relationship):
        model.cls.seq_relationship = None


def _is_blank(module: nn.Module) -> bool:
    return not any(weight.any() for weight in module.parameters())


def first_position(model: PreTrainedModel) -> int:
    """Return the position id of a sequence's first token. The RoBERTa family counts from after its padding id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_id = getattr(table, "padding_idx", None)
    return 0 if padding_id is None else padding_id + 1
