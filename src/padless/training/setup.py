"""From a resolved run to its model and optimizer on this machine. What cannot fit is refused before it is loaded."""

import gc
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from padless.config.options import TrainingMachineOptions
from padless.data.preparing.served import TrainedOn
from padless.distributed.ranks import Ranks
from padless.errors import UserError, inform, need_extra
from padless.files.ranks import local_world_size
from padless.models import devices
from padless.models.adapters import adapt
from padless.models.export import Export, plan_export
from padless.models.flops import Work
from padless.models.layers import trained_count, weight_count
from padless.models.patches.overriding import has_overrides
from padless.models.second import empty_teacher
from padless.models.weights import empty_model
from padless.optim.registry import optimizer_kind, state_bytes
from padless.optim.updater import Updater
from padless.reports.card import card
from padless.training import memory
from padless.training.estimate import Layout
from padless.training.fitting import Demand, Devices, check_fit, chooses_checkpointing, gigabytes, open_layouts
from padless.training.folder import RunFolder
from padless.training.lora_setup import warn_of_limits, with_lora
from padless.training.memory import OutOfMemory
from padless.training.memory_note import MemoryNote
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
    memory_note: MemoryNote


def set_up(run: ResolvedRun, folder: RunFolder, ranks: Ranks, device: torch.device) -> Setup:
    config = run.config
    source = run.source
    empty = empty_model(source)
    if not config.plan.stream and not run.start:  # A stream's ledger is of a sample.
        held_out = [each.data.store.ledger for each in run.data.held_out.values()]
        run.task.check_data([*run.data.ledgers, *held_out])
    free = min(ranks.run_on_all_ranks(lambda: memory.free_bytes(device)))
    hardware = Devices(ranks.size, ranks.run_on_rank_zero(local_world_size), free)
    machine, kept_layout = _choose_machine(run, empty, hardware, ranks, device)
    settings = ModelSettings(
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
    teacher = empty_teacher(source, machine.precision)
    if teacher:
        work = replace(work, teacher=Work.of(teacher, causal=source.kind.is_causal, frozen=False))
    if settings.lora:
        adapt(empty, settings.lora, device)
        warn_of_limits(run, empty, settings.lora)

    if config.optimizer.dtype == "8bit":
        need_extra("8bit", "bitsandbytes", "--optimizer-dtype 8bit")
    optimizer = optimizer_kind(config.optimizer)
    state_numbers = state_bytes(empty, config.optimizer) // torch.float32.itemsize
    checkpoint_numbers = trained_count(empty) * (1 + len(config.eval.metrics or ())) + state_numbers
    demand = Demand(replace(config, machine=machine), source, empty, run.data.longest, run.data.step_tokens, teacher)
    layout = ranks.run_on_rank_zero(lambda: _choose_layout(demand, hardware, device, kept_layout))
    note = _memory_note(folder, demand, layout.shards, ranks, device)
    machine = machine.with_checkpointing(ranks.run_on_rank_zero(lambda: note.checkpointing(layout.checkpointing)))
    settings = replace(settings, shards=layout.shards)
    ranks.run_on_rank_zero(lambda: check_space(folder, config.checkpoints, weights, checkpoint_numbers, export))

    model = set_up_model(source, machine, device, ranks, run.data.max_length, settings)
    model.check_groups(run.data.splitter)
    if optimizer.counts_every_token:
        if model.layout.padded:
            raise UserError(
                f"{config.model.name}: is padded, as {model.probe.reason}, and --optimizer {config.optimizer.name} "
                "would count the padding. Give another."
            )
        if has_overrides(model.hf_model):
            raise UserError(
                f"{config.model.name}: runs some of its modules on padded groups of sequences, and --optimizer "
                f"{config.optimizer.name} would count the padding. Give another."
            )
        model = model.with_layout(few_sizes=False)
        model = model.without_sharing(f"--optimizer {config.optimizer.name} would count a shared token only once")
    updater = optimizer.updater(model.packed, config.optimizer, run.identity.steps, model.parallel)
    micro_tokens = machine.micro_tokens
    if micro_tokens is None:
        model, micro_tokens = _measured(model, run, note)
    machine = machine.with_checkpointing(model.checkpointing)
    micro_tokens = ranks.run_on_rank_zero(
        partial(note.micro_tokens, micro_tokens, is_measured=not machine.micro_tokens)
    )
    model = model.with_layout(micro_tokens=micro_tokens, longest=run.data.longest)
    machine = replace(machine, micro_tokens=micro_tokens, compile=model.compiled)
    return Setup(model, updater, export, machine, work, _lora_summary(model, weights), note)


def _measured(model: ReadyModel, run: ResolvedRun, note: MemoryNote) -> tuple[ReadyModel, int]:
    """Return the model, fully checkpointed if the longest sequence turns out to need that, and the tokens that fit."""
    ranks = model.parallel.ranks
    config = replace(run.config, machine=run.config.machine.with_checkpointing(model.checkpointing))
    has_remedy = model.checkpointing != "full" and chooses_checkpointing(run.config.machine, model.hf_model)
    try:
        with memory.noticing_memory(ranks, config):
            return model, memory.fit_micro_tokens(
                model.parallel, model.packed, model.layout, model.device, run.data.longest, needs_headroom=has_remedy
            )
    except OutOfMemory as error:
        if not has_remedy:
            raise
        if ranks.are_parted:
            if ranks.rank == 0:
                note.leave(model.layout.micro_tokens, "full")
            raise OutOfMemory(f"{error} Otherwise the next start takes --activation-checkpointing.") from None
    gc.collect()  # The error's traceback held the activations.
    model.parallel.abandon_step()
    inform("To save memory, full activation checkpointing is on. A trial pass needed more than was estimated.")
    return _measured(model.fully_checkpointed(), run, note)


def _memory_note(folder: RunFolder, demand: Demand, shards: int, ranks: Ranks, device: torch.device) -> MemoryNote:
    asked = demand.config.machine
    circumstances = {
        "layout": _recorded(_device_kind(ranks, device), ranks, Layout(shards, asked.checkpointing)),
        "may_checkpoint": chooses_checkpointing(asked, demand.empty),
        "precision": asked.precision,
        "trained": trained_count(demand.empty),
        "longest": demand.longest,
    }
    return MemoryNote(folder.folder, circumstances)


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
    stops = tokenizer.hf_tokenizer.convert_ids_to_tokens(data.stop_ids) if run.source.kind.writes_text else []
    text = card(config, run.task.pipeline_tag, run.identity.steps, run.identity.first_step, data.ledgers, stops)
    return export.with_card(text)


def _choose_machine(
    run: ResolvedRun, empty: PreTrainedModel, hardware: Devices, ranks: Ranks, device: torch.device
) -> tuple[TrainingMachineOptions, Layout | None]:
    """Return the options with the precision and compiling decided, and any layout that is to be kept.

    Where the layout of its checkpoint is open to it, a run keeps all that was chosen there, and goes on bit for bit.
    """
    machine = replace(run.config.machine, device=device.type)  # type: ignore[arg-type]
    before = run.start.checkpoint.machine if run.start and run.start.is_own else {}
    kind = _device_kind(ranks, device)
    kept = None
    for layout in open_layouts(machine, empty, hardware):
        is_as_before = before.get("layout") == _recorded(kind, ranks, layout)
        if is_as_before and machine.precision in (None, before["precision"]):
            kept = layout
            machine = replace(machine, **{name: before[name] for name in _CHOSEN if getattr(machine, name) is None})
    if machine.compile is None:
        tokens = run.data.step_tokens * (run.identity.steps - run.identity.first_step) // ranks.size
        machine = replace(machine, compile=devices.compiling_pays(empty, device, tokens))
    precision, *_ = ranks.run_on_all_ranks(
        lambda: devices.choose_precision(machine.precision, device, machine.gpu_precision)
    )
    return replace(machine, precision=precision), kept


def _choose_layout(demand: Demand, hardware: Devices, device: torch.device, kept: Layout | None) -> Layout:
    """Return the layout to train in, and say where memory has forced a slower one than the options ask for."""
    if kept:
        check_fit(demand, hardware, kept, device)
        return kept
    layouts = demand.layouts(hardware)
    fastest = layouts[0]
    layout = demand.roomy_layout(hardware) or layouts[-1]
    check_fit(demand, hardware, layout, device)
    changes = []
    if layout.shards != fastest.shards:
        changes.append(f"each copy of the model is sharded over {layout.shards // hardware.per_machine} machines")
    if layout.checkpointing != fastest.checkpointing:
        changes.append(f"{layout.checkpointing} activation checkpointing is on")
    if changes:
        inform(
            f"To save memory, {' and '.join(changes)}. Otherwise a rank would need about "
            f"{gigabytes(demand.estimate(fastest, hardware).total)} of the {gigabytes(hardware.memory)} that are free."
        )
    return layout


def _device_kind(ranks: Ranks, device: torch.device) -> str:
    return ranks.run_on_rank_zero(lambda: torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)


def _recorded(device_kind: str, ranks: Ranks, layout: Layout) -> list[object]:
    checkpointing = {None: False, "full": True, "selective": "selective"}[layout.checkpointing]
    recorded: list[object] = [device_kind, ranks.size, layout.shards, checkpointing]
    if ranks.context.size > 1:
        recorded.append(ranks.context.size)
    return recorded


def machine_choices(machine: TrainingMachineOptions, model: ReadyModel) -> dict[str, Any]:
    """Return what a checkpoint records of the machine."""
    ranks = model.parallel.ranks
    layout = Layout(model.parallel.shards, machine.checkpointing)
    return {
        "layout": _recorded(_device_kind(ranks, model.device), ranks, layout),
        "precision": machine.precision,
        "micro_tokens": machine.micro_tokens,
        "compile": machine.compile,
    }
