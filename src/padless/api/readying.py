"""From an outline to a network and its optimizer on this machine."""

from dataclasses import replace
from typing import Any

import torch

from padless.api.networks import Built, build
from padless.api.outlines import Outline
from padless.api.supplies import used_tokenizer
from padless.config.options import TrainingMachineOptions
from padless.encoding.sides import with_settings
from padless.errors import UserError
from padless.models import devices
from padless.models.export import Export, plan_export
from padless.models.layers import weight_count
from padless.models.weights import empty_model
from padless.optim.thor import Thor
from padless.optim.updater import STATES, Updater
from padless.training import memory
from padless.training.folder import RunFolder
from padless.training.parallel import shard_count
from padless.training.ranks import Ranks
from padless.training.retention import check_space


def ready(
    ours: Outline, run: RunFolder, ranks: Ranks, device: torch.device
) -> tuple[Built, Updater, Export, TrainingMachineOptions]:
    """All that needs memory, and the choices made for this machine. What cannot fit is refused before it is loaded."""
    config, source, data = ours.config, ours.source, ours.data
    empty, states = empty_model(source), STATES[config.optimizer.name] + bool(config.optimizer.smoothing)
    machine, shards = _machine(ours, empty, ranks, device), shard_count(config.machine, ranks.size)
    assert config.save_dtype and config.plan.max_length
    tokenizer = used_tokenizer(data, ours.tokenizer)
    if config.task == "translation":
        tokenizer = replace(tokenizer, files=with_settings(tokenizer.files, max_length=config.plan.max_length))
    export = plan_export(source, empty, tokenizer, data.stop_ids, config.save_dtype)
    ranks.each(lambda: memory.check_fit(config.model.name, empty, device, states, shards, ranks.size))
    ranks.first(
        lambda: check_space(
            run, config.checkpoints, weight_count(empty), states + len(config.eval.metrics or ()), export
        )
    )

    built = build(
        source,
        machine,
        device,
        ranks,
        config.plan.max_length,
        shards=shards,
        seed=config.seed,
        dropout=config.dropout,
        z_loss=config.z_loss,
        smoothing=config.label_smoothing,
        pairs=config.masking.next_sentence,
    )
    if is_thor := config.optimizer.name == "thor":  # Every row of a layer counts towards its factors.
        if built.layout.padded:
            raise UserError(
                f"{config.model.name}: is padded, as {built.verdict.reason}, and THOR would count the padding. "
                "Give another --optimizer."
            )
        built = replace(built, layout=replace(built.layout, few_sizes=False))
    updater = (Thor if is_thor else Updater)(built.model, config.optimizer, ours.definition.steps, built.parallel)
    tokens = machine.micro_tokens or memory.fit_micro_tokens(
        built.parallel, built.network, built.layout, device, data.longest
    )
    built = replace(built, layout=replace(built.layout, micro_tokens=tokens))
    return built, updater, export, replace(machine, micro_tokens=tokens, compile=built.compiled)


def _machine(ours: Outline, empty: Any, ranks: Ranks, device: torch.device) -> TrainingMachineOptions:
    """On the layout of its checkpoint, a run keeps what was chosen there, and so goes on bit for bit."""
    given = replace(ours.config.machine, device=device.type)  # type: ignore[arg-type]
    earlier, now = ours.start.about.machine if ours.start and ours.start.is_own else {}, chosen(given, ranks, device)
    if earlier.get("layout") == now["layout"] and given.precision in (None, earlier["precision"]):
        given = replace(given, **{name: earlier[name] for name in now if now[name] is None})
    tokens = ours.data.step_tokens * (ours.definition.steps - ours.definition.first_step) // ranks.size
    compile = devices.compiling_pays(empty, device, tokens) if given.compile is None else given.compile
    return replace(
        given,
        precision=ranks.first(lambda: devices.choose_precision(given.precision, device, given.gpu_precision)),
        compile=compile,
    )


def chosen(machine: TrainingMachineOptions, ranks: Ranks, device: torch.device) -> dict[str, Any]:
    kind = ranks.first(lambda: torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)
    layout = [kind, ranks.size, shard_count(machine, ranks.size), machine.activation_checkpointing]
    return {"layout": layout, **{name: getattr(machine, name) for name in ("precision", "micro_tokens", "compile")}}
