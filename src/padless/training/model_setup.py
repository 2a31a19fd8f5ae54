"""From a source to a network that has passed the probe, on every rank."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from padless.batching.assignment import BatchLayout
from padless.config.options import MachineOptions, TrainingMachineOptions
from padless.distributed.parallelize import Parallel, replicated, sharded
from padless.distributed.ranks import Ranks
from padless.errors import UserError, inform
from padless.models import devices
from padless.models.adapters import LoraSpec, adapt
from padless.models.experts import autocast_experts
from padless.models.layers import attention_par, checkpoint_activations, compile_layers, first_layers
from padless.models.packed import PackedModel
from padless.models.probing.probe import ProbeResult, probe
from padless.models.rows import blank_rows, start_rows
from padless.models.source import ModelSource, rope_barrier
from padless.models.weights import empty_model, load_model
from padless.nn.dropout import quicken_dropout
from padless.tasks.registry import NETWORKS
from padless.training import memory


@dataclass(frozen=True)
class Recipe:
    """How a source is made ready for training. The usual one leaves it as it is."""

    shards: int = 1
    seed: int = 0
    dropout: float | None = None
    z_loss: float = 0.0
    smoothing: float = 0.0
    pairs: bool = False
    balance: float | None = None  # The coefficient of a balance loss, in place of the config's.
    adapter: LoraSpec | None = None
    maybe_blank: tuple[int, ...] = ()  # Rows that the adapter also trains, from a new start, if they are blank.
    is_fork: bool = False


@dataclass(frozen=True)
class Built:
    source: ModelSource
    network: PackedModel  # Bare. It is called through `parallel`.
    parallel: Parallel
    layout: BatchLayout
    verdict: ProbeResult
    compiled: bool
    adapter: LoraSpec | None

    @property
    def model(self) -> Any:
        return self.network.model


def build(
    source: ModelSource, machine: MachineOptions, device: torch.device, ranks: Ranks, max_length: int, recipe: Recipe
) -> Built:
    """Rank 0 probes for all. A model to be sharded is whole only on its host, and is probed in its first layers."""
    precision, shards = devices.choose_precision(machine.precision, device, machine.gpu_precision), recipe.shards
    training = machine if isinstance(machine, TrainingMachineOptions) else None
    models, adapter, par = _models(source, recipe, device, ranks)
    for model in models if training and training.activation_checkpointing else ():
        checkpoint_activations(model)
    for model in models if precision != "fp32" else ():
        autocast_experts(model)

    def choose() -> tuple[Any, ...]:
        micro_tokens = machine.micro_tokens or memory.usual_micro_tokens(device, precision, source.task)
        model, layout = (
            models[0],
            BatchLayout(micro_tokens, False, rope_barrier(source.config), device.type != "cpu", par),
        )
        with first_layers(model) if shards > 1 else nullcontext():
            found = probe(
                model.to(device),
                source.options.name,
                precision,
                layout,
                max_length,
                task=source.task,
                require_packed=machine.require_packed,
                compile=bool(training and training.compile),
                balance=recipe.balance,
            )
            model.to(devices.HOST if shards > 1 else device)
        attention = model.config.get_text_config()._attn_implementation
        return attention, found.network.rule, found.layout, found.verdict, found.compiled

    attention, rule, layout, verdict, compiled = ranks.run_on_rank_zero(choose)
    (model := models.pop()).set_attn_implementation(attention)
    if device.type == "cpu":
        quicken_dropout(model)
    if compiled:
        compile_layers(model)
    network = NETWORKS[source.task](model, rule, precision, recipe.z_loss, recipe.smoothing)
    if recipe.balance is not None:
        network.balance = recipe.balance
    if shards > 1:
        parallel = sharded(network, models.pop().state_dict() if models else {}, ranks, shards, device)
    else:
        parallel = replicated(network.to(device), ranks) if training else Parallel(network, ranks)
    return Built(source, network, parallel, layout, verdict, compiled, adapter)


def _models(
    source: ModelSource, recipe: Recipe, device: torch.device, ranks: Ranks
) -> tuple[list[Any], LoraSpec | None, float]:
    """The loaded one and, to be sharded, an empty one, which is all that later ranks then have."""
    adapter, whole = recipe.adapter, list[Any]()
    frozen = adapter.options.frozen if adapter else None
    home = devices.HOST if adapter or recipe.shards > 1 else device

    def load() -> None:
        if recipe.shards == 1 or not ranks.rank:
            whole.append(
                load_model(source, home, seed=recipe.seed, dropout=recipe.dropout, pairs=recipe.pairs, frozen=frozen)
            )

    ranks.run_on_all_ranks(load)
    models = whole + [empty_model(source, dropout=recipe.dropout) for _ in range(recipe.shards > 1)]
    par = attention_par(models[0])
    if adapter:
        if blank := ranks.run_on_rank_zero(lambda: blank_rows(whole[0], recipe.maybe_blank)):
            if recipe.is_fork:
                raise UserError(
                    f"{source.options.name} has never learnt the ids {blank}, and the forked adapter does not train "
                    "them. Leave out --from-checkpoint, and give --model that run's merged model."
                )
            inform(f"{source.options.name} has never learnt the ids {blank}, so their rows start anew and are trained.")
            adapter = replace(adapter, rows=sorted({*adapter.rows, *blank}))
        for model in models:
            if blank and model in whole:
                start_rows(model, blank)
            adapt(model, adapter, device, recipe.seed)
    return models, adapter, par
