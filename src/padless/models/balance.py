"""The balance loss of a mixture of experts, in sums that add up over micro-batches and ranks.

transformers takes it over a batch's tokens in all layers: the number of experts, times the sum over the experts of the
share of tokens that chose each and its mean probability. The shares have no gradient. So once those of the whole step
are known, each micro-batch's probabilities give its part of the loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from padless.batching.micro_batch import MicroBatch, on_device
from padless.models.heads import is_classifier
from padless.nn.context_parallel import ContextGroup
from padless.nn.trunks import TrunkTensors

# Names of sums.
BALANCE_LOSS = "balance_loss"
EXPERT_LOAD = "expert_load"
ROUTER_PROBABILITIES = "router_probabilities"


@dataclass(frozen=True)
class Routing:
    """Sums over the tokens of a micro-batch's sequences."""

    load: Tensor  # [layers, experts] The tokens that chose each expert.
    probabilities: Tensor  # [experts] Summed over the layers too.


def may_balance(model: PreTrainedModel) -> bool:
    """Return whether it is a decoder with a vocabulary head, whose config can ask for its routers' logits."""
    config = model.config.get_text_config()
    return hasattr(config, "output_router_logits") and not config.is_encoder_decoder and not is_classifier(model)


def balance_coefficient(model: PreTrainedModel) -> float:
    """Return what the model itself multiplies its balance loss by. It is 0 unless the config asks for that loss."""
    config = model.config.get_text_config()
    if not may_balance(model) or not config.output_router_logits:
        return 0.0
    for holder, name in ((model, "router_aux_loss_coef"), (model, "aux_loss_coef"), (config, "router_aux_loss_coef")):
        if hasattr(holder, name):
            return getattr(holder, name)
    return 0.0


def router_inputs(model: PreTrainedModel, *, wanted: bool) -> dict[str, bool]:
    """Return the argument that makes a model give its routers' logits or not, whatever its config says."""
    if hasattr(model.config.get_text_config(), "output_router_logits"):
        return {"output_router_logits": wanted}
    return {}


def routing_of(
    model: PreTrainedModel,
    router_logits: Sequence[Tensor],
    batch: MicroBatch,
    trunks: TrunkTensors | None,
    context: ContextGroup,
) -> Routing:
    """Return the routing of a micro-batch, from each layer's logits for the tokens that this rank has computed."""
    by_layer = [logits.flatten(0, -2).float().softmax(1) for logits in router_logits]
    layers = len(by_layer)
    experts = by_layer[0].shape[1]
    probabilities = torch.stack(by_layer).sum(0)  # [tokens, experts]
    chosen = [values.topk(_experts_per_token(model)).indices + layer * experts for layer, values in enumerate(by_layer)]
    cells = torch.cat(chosen, dim=1)  # [tokens, layers * experts per token] Indices into the flat load.

    uses = _uses(batch)
    own = context.own(len(uses))
    tokens = torch.arange(len(uses), device=uses.device)[own]

    def of_own_tokens(name: str, rows: Tensor) -> Tensor:
        if trunks is None:
            return context.select(rows, tokens)
        return context.select(trunks.joined(name, rows), tokens, trunks.sizes(name))

    probabilities = of_own_tokens(ROUTER_PROBABILITIES, probabilities) * uses[own, None]
    cells = of_own_tokens(EXPERT_LOAD, cells)
    load = uses.new_zeros(layers * experts).index_add_(0, cells.flatten(), uses[own, None].expand_as(cells).flatten())
    return Routing(context.sum(load).view(layers, experts), context.sum(probabilities.sum(0)))


def balance_share(model: PreTrainedModel, probabilities: Tensor, load: Tensor) -> Tensor:
    """Return the part that some tokens' `probabilities` have in the balance loss of all the tokens in `load`."""
    chosen = load.sum(0)
    rows = (chosen.sum() / _experts_per_token(model)).clamp(min=1)  # Tokens times layers.
    return len(chosen) * (chosen / rows * probabilities / rows).sum()


def relative_load(load: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each expert's load over the mean of its layer."""
    return load / load.mean(1, keepdims=True).clip(min=1e-30)


def _experts_per_token(model: PreTrainedModel) -> int:
    return getattr(model, "num_experts_per_tok", None) or model.config.get_text_config().num_experts_per_tok


def _uses(batch: MicroBatch) -> Tensor:
    """Return how many of its sequences hold each token of any trunk, and then of the micro-batch itself.

    Padding and filler are in none. Nor is a trunk that it opens, whose tokens count in its branches.
    """
    sequences = 0 if batch.opens else batch.num_sequences
    if batch.shared is None:
        segments = batch.segment_ids.flatten()
        return ((segments >= 0) & (segments < sequences)).float()
    tree = batch.shared.tree
    places = tree.places if sequences else tree.places[:0]
    uses = np.bincount(places, minlength=tree.trunk_tokens + len(batch.input_ids))
    return on_device(uses.astype(np.float32), batch.input_ids.device)
