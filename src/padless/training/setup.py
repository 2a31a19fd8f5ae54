"""From a resolved run to its model and optimizer on this machine. What cannot fit is refused before it is loaded."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PreTrainedModel

from padless.config.options import TrainingMachineOptions
from padless.distributed.parallelize import shard_count
from padless.distributed.ranks import Ranks
from padless.errors import UserError
from padless.models import devices
from padless.models.adapters import adapt
from padless.models.export import Export, plan_export
from padless.models.flops import Work
from padless.models.layers import trained_count, weight_count
from padless.models.weights import empty_model
from padless.optim.registry import optimizer_kind
from padless.optim.updater import Updater
from padless.reports.card import card
from padless.tasks.task import TrainedOn
from padless.training import memory
from padless.training.folder import RunFolder
from padless.training.lora_setup import warn_of_limits, with_lora
from padless.training.model_setup import ModelSettings, ReadyModel, set_up_model
from padless.training.resolve import ResolvedRun
from padless.training.retention import check_space

_CHOSEN = ("precision", "micro_tokens", "compile")  # The options that padless chooses for a machine.


@dataclass(frozen=True)
class Setup:
    model: ReadyModel
    updater: Updater
    export: Export
    machine: TrainingMachineOptions  # With the choices that were made for it.
    work: Work
    lora: dict[str, Any] | None  # For the summary: what is trained, and how the rest is kept.


def set_up(run: ResolvedRun, folder: RunFolder, ranks: Ranks, device: torch.device) -> Setup:
    config = run.config
    source = run.source
    empty = empty_model(source)
    if not config.plan.stream and not run.start:  # A stream's ledger is of a sample.
        held_out = [each.data.store.ledger for each in run.data.held_out.values()]
        run.task.check_data([*run.data.ledgers, *held_out])
    machine = _choose_machine(run, empty, ranks, device)
    settings = ModelSettings(
        shards=shard_count(machine, ranks.size),
        seed=config.seed,
        dropout=config.dropout,
        pair_head=run.task.trains_pair_head,
        balance=run.identity.balance,
    )
    if config.lora.rank:
        settings = with_lora(settings, run, empty, machine.precision)
    export = _plan_export(run, empty)
    weights = weight_count(empty)
    work = Work.of(empty, causal=source.kind.is_causal, frozen=settings.lora is not None)
    if settings.lora:
        adapt(empty, settings.lora, device)
        warn_of_limits(run, empty, settings.lora)

    optimizer = optimizer_kind(config.optimizer)
    states = optimizer.states + (1 if config.optimizer.smoothing else 0)
    checkpoint_numbers = int(trained_count(empty) * (1 + states + len(config.eval.metrics or ())))
    ranks.run_on_all_ranks(
        lambda: memory.check_fit(source, weights, empty, device, states, settings.shards, ranks.size)
    )
    ranks.run_on_rank_zero(lambda: check_space(folder, config.checkpoints, weights, checkpoint_numbers, export))

    model = set_up_model(source, machine, device, ranks, run.data.max_length, settings)
    model.check_groups(run.data.splitter)
    if optimizer.counts_every_token:
        if model.layout.padded:
            raise UserError(
                f"{config.model.name}: is padded, as {model.probe.reason}, and --optimizer {config.optimizer.name} "
                "would count the padding. Give another."
            )
        model = model.with_layout(few_sizes=False)
        model = model.without_sharing(f"--optimizer {config.optimizer.name} would count a shared token only once")
    updater = optimizer.updater(model.packed, config.optimizer, run.identity.steps, model.parallel)
    micro_tokens = machine.micro_tokens
    if micro_tokens is None:
        micro_tokens = memory.fit_micro_tokens(model.parallel, model.packed, model.layout, device, run.data.longest)
    model = model.with_layout(micro_tokens=micro_tokens, longest=run.data.longest)
    machine = replace(machine, micro_tokens=micro_tokens, compile=model.compiled)
    return Setup(model, updater, export, machine, work, _lora_summary(model, weights))


def _lora_summary(model: ReadyModel, weights: int) -> dict[str, Any] | None:
    if model.lora is None:
        return None
    trained = trained_count(model.hf_model)
    return {"trained": trained, "of": weights, "frozen": model.lora.options.frozen, "rows": model.lora.rows}


def _plan_export(run: ResolvedRun, empty: PreTrainedModel) -> Export:
    config = run.config
    data = run.data
    assert config.save_dtype
    trained_on = TrainedOn(data.encodings, data.stop_ids, config.plan.max_length, config.model.from_scratch)
    tokenizer = run.task.tokenizer_to_save(data.used_tokenizer(run.tokenizer), trained_on)
    generation = run.task.generation_config(run.source, empty, tokenizer, data.stop_ids)
    export = plan_export(run.source, empty, tokenizer, data.stop_ids, config.save_dtype, generation)
    stops = tokenizer.hf_tokenizer.convert_ids_to_tokens(data.stop_ids) if run.source.kind.is_causal else []
    text = card(config, run.task.pipeline_tag, run.identity.steps, run.identity.first_step, data.ledgers, stops)
    return export.with_card(text)


def _choose_machine(
    run: ResolvedRun, empty: PreTrainedModel, ranks: Ranks, device: torch.device
) -> TrainingMachineOptions:
    """On the layout of its checkpoint, a run keeps what was chosen there, and so goes on bit for bit."""
    machine = replace(run.config.machine, device=device.type)  # type: ignore[arg-type]
    now = machine_choices(machine, ranks, device)
    before = run.start.checkpoint.machine if run.start and run.start.is_own else {}
    if before.get("layout") == now["layout"] and machine.precision in (None, before["precision"]):
        machine = replace(machine, **{name: before[name] for name in _CHOSEN if now[name] is None})
    if machine.compile is None:
        tokens = run.data.step_tokens * (run.identity.steps - run.identity.first_step) // ranks.size
        machine = replace(machine, compile=devices.compiling_pays(empty, device, tokens))
    precision = ranks.run_on_rank_zero(
        lambda: devices.choose_precision(machine.precision, device, machine.gpu_precision)
    )
    return replace(machine, precision=precision)


def machine_choices(machine: TrainingMachineOptions, ranks: Ranks, device: torch.device) -> dict[str, Any]:
    """Return what a checkpoint records of the machine."""
    kind = ranks.run_on_rank_zero(lambda: torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)
    layout = [kind, ranks.size, shard_count(machine, ranks.size), machine.activation_checkpointing]
    if machine.context_parallel > 1:
        layout.append(machine.context_parallel)
    return {
        "layout": layout,
        "precision": machine.precision,
        "micro_tokens": machine.micro_tokens,
        "compile": machine.compile,
    }
