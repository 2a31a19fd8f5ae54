"""From a model's name to a network that has passed the probe, on every rank."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from padless.attention.dropout import quicken_dropout
from padless.config import defaults
from padless.config.options import DataOptions, MachineOptions, ModelOptions, TrainingMachineOptions
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError
from padless.files.folders import fetched
from padless.models import devices
from padless.models.layers import attention_par, checkpoint_activations, compile_layers, first_layers, positions_of
from padless.models.source import PRESETS, Source, is_preset, open_source, rope_barrier
from padless.models.weights import empty_model, load_model
from padless.planning.micro import Layout
from padless.preparing.pair_vocabulary import vocabulary_for
from padless.preparing.prepare import tokenizer_for
from padless.probing.probe import Verdict, probe
from padless.tasks.kinds import NETWORKS
from padless.tasks.network import Network
from padless.training import memory
from padless.training.parallel import Parallel, gathered, replicated, sharded
from padless.training.ranks import Ranks


@dataclass(frozen=True)
class Built:
    source: Source
    model: Any
    network: Network  # Bare. It is called through `parallel`.
    parallel: Parallel
    layout: Layout
    verdict: Verdict
    compiled: bool


def find_source(options: ModelOptions, task: str, cache: Path, datas: Sequence[DataOptions] = ()) -> Source:
    """A new translation model takes its vocabulary from `datas`."""
    tokenizer, weights = (name and fetched(name, cache) for name in (options.tokenizer, options.weights))
    if task == "translation" and datas and is_preset(options.name):
        tokenizer = vocabulary_for(tokenizer, datas, cache)
    return open_source(replace(options, name=fetched(options.name, cache), tokenizer=tokenizer, weights=weights), task)


def max_length_of(source: Source, given: int | None) -> int:
    return defaults.max_length(given, positions_of(empty_model(source)), source.task)


def find_tokenizer(source: Source, data: DataOptions) -> Tokenizer:
    options = source.options
    if source.folder in PRESETS.values() and not options.tokenizer:
        raise UserError(f"{options.name}: is a preset, with no tokenizer. Add --tokenizer, or give a trained model.")
    name = options.tokenizer or (str(source.folder) if source.is_local else options.name)
    revision = None if options.tokenizer else source.revision
    tokenizer = tokenizer_for(name, data, source.task, trust_remote_code=options.trust_remote_code, revision=revision)
    source.check_tokenizer(tokenizer)
    return tokenizer


def build(
    source: Source,
    machine: MachineOptions,
    device: torch.device,
    ranks: Ranks,
    max_length: int,
    *,
    shards: int = 1,
    seed: int = 0,
    dropout: float | None = None,
    z_loss: float = 0.0,
    smoothing: float = 0.0,
    pairs: bool = False,
) -> Built:
    """Rank 0 probes for all. A model to be sharded is whole only on its host, and is probed in its first layers."""
    devices.tune_process(device)
    precision, training = (
        devices.choose_precision(machine.precision, device, machine.gpu_precision),
        isinstance(machine, TrainingMachineOptions),
    )
    recomputing, compile = (bool(getattr(machine, name, False)) for name in ("activation_checkpointing", "compile"))
    models: list[Any] = []

    def load() -> None:
        if shards == 1 or not ranks.rank:
            models.append(
                load_model(
                    source, device if shards == 1 else torch.device("cpu"), seed=seed, dropout=dropout, pairs=pairs
                )
            )
        if shards > 1:
            models.append(empty_model(source, dropout=dropout))
        for model in models if recomputing else ():
            checkpoint_activations(model)

    def choose() -> tuple[Any, ...]:
        model, micro_tokens = (
            models[0],
            machine.micro_tokens or memory.usual_micro_tokens(device, precision, source.task),
        )
        layout = Layout(micro_tokens, False, rope_barrier(source.config), device.type != "cpu", attention_par(model))
        with first_layers(model) if shards > 1 else nullcontext():
            name, required = source.options.name, machine.require_packed
            found = probe(
                model.to(device),
                name,
                precision,
                layout,
                max_length,
                task=source.task,
                require_packed=required,
                compile=compile,
            )
            model.to("cpu" if shards > 1 else device)
        attention = model.config.get_text_config()._attn_implementation
        return attention, found.network.rule, found.layout, found.verdict, found.compiled

    ranks.each(load)
    attention, rule, layout, verdict, compiled = ranks.first(choose)
    (model := models.pop()).set_attn_implementation(attention)
    if device.type == "cpu":
        quicken_dropout(model)
    if compiled:
        compile_layers(model)
    network = NETWORKS[source.task](model, rule, precision, z_loss, smoothing)
    if shards > 1:
        parallel = sharded(network, models.pop().state_dict() if models else {}, ranks, shards, device)
    else:
        parallel = replicated(network, ranks) if training else Parallel(network, ranks)
    return Built(source, model, network, parallel, layout, verdict, compiled)


def whole_model(built: Built) -> Any:
    """A stock model of its own with the weights as they are now. Every rank calls this, and rank 0 alone gets it."""
    weights = gathered(built.model) if built.parallel.shards > 1 else built.model.state_dict()
    if built.parallel.ranks.rank:
        return None
    (model := empty_model(built.source)).load_state_dict(weights, assign=True)
    model.tie_weights()
    return model
