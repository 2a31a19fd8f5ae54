"""From an outline to a network and its optimizer on this machine."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from padless.config.options import TrainingMachineOptions
from padless.data.preparing.served import Encoding, served
from padless.distributed.parallelize import shard_count
from padless.distributed.ranks import Ranks
from padless.errors import UserError, need_extra, warn
from padless.models import devices
from padless.models.adapters import LoraSpec, adapt, lora_settings, stacked_experts, table_names
from padless.models.decoding import generation_settings, stops_in
from padless.models.export import Export, plan_export
from padless.models.flops import Work
from padless.models.layers import trained_count, weight_count
from padless.models.weights import empty_model
from padless.optim.thor import Thor
from padless.optim.updater import STATES, Updater
from padless.reports.card import card
from padless.tasks.translation.sides import with_settings
from padless.training import memory
from padless.training.checks import check_masking
from padless.training.data_sources import Stored, used_tokenizer
from padless.training.folder import RunFolder
from padless.training.model_setup import Built, Recipe, build
from padless.training.resolve import Outline
from padless.training.retention import check_space


@dataclass(frozen=True)
class Ready:
    built: Built
    updater: Updater
    export: Export
    machine: TrainingMachineOptions  # With the choices that were made for it.
    work: Work
    lora: dict[str, Any] | None


def ready(ours: Outline, run: RunFolder, ranks: Ranks, device: torch.device) -> Ready:
    """All that needs memory. What cannot fit is refused before it is loaded."""
    config, source, data, empty = ours.config, ours.source, ours.data, empty_model(ours.source)
    if isinstance(data, Stored) and not ours.start:  # A stream's ledger is of a sample.
        check_masking(config, [*data.ledgers, *(held.store.ledger for held in data.held_out.values())])
    machine = _machine(ours, empty, ranks, device)
    recipe = _recipe(ours, empty, ranks, machine.precision)
    export, weights = _export(ours, empty), weight_count(empty)
    work = Work.of(empty, causal=config.task == "causal", frozen=bool(recipe.adapter))
    if recipe.adapter:
        adapt(empty, recipe.adapter, device)
        _tell_limits(ours, empty, recipe.adapter)
    states = STATES[config.optimizer.name] + bool(config.optimizer.smoothing)
    numbers = trained_count(empty) * (1 + states + len(config.eval.metrics or ()))
    ranks.run_on_all_ranks(lambda: memory.check_fit(source, weights, empty, device, states, recipe.shards, ranks.size))
    ranks.run_on_rank_zero(lambda: check_space(run, config.checkpoints, weights, numbers, export))
    built = build(source, machine, device, ranks, data.max_length, recipe)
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
    lora = None
    if built.adapter:
        lora = {
            "trained": trained_count(built.model),
            "of": weights,
            "frozen": built.adapter.options.frozen,
            "rows": built.adapter.rows,
        }
    return Ready(built, updater, export, replace(machine, micro_tokens=tokens, compile=built.compiled), work, lora)


def _recipe(ours: Outline, empty: Any, ranks: Ranks, precision: str | None) -> Recipe:
    """A run that goes on from a checkpoint trains the layers and rows that it trained."""
    config, pairs, saved = ours.config, ours.config.masking.next_sentence, ours.source.adapter
    shards = shard_count(config.machine, ranks.size)
    recipe = Recipe(
        shards, config.seed, config.dropout, config.z_loss, config.label_smoothing, pairs, ours.definition.balance
    )
    if not config.lora.rank:
        return recipe
    if config.lora.frozen == "4bit":
        need_extra("4bit", "bitsandbytes", "--frozen-dtype 4bit")
    # Autocast would round the frozen weights to bf16 in every pass.
    options = replace(config.lora, frozen=config.lora.frozen or ("bf16" if precision == "bf16" else "fp32"))
    has_chats = any(ledger.chats for ledger in ours.data.ledgers)
    framing = {*ours.data.stop_ids, *(ours.tokenizer.written_ids() if has_chats else ())}
    rows, maybe_blank = list(ours.source.added_ids), framing.union(ours.source.added_ids)
    if saved:
        rows = sorted({*rows, *saved.rows})
        maybe_blank.difference_update(saved.rows)
    if ours.start and ours.start.about.lora:
        rows, settings = ours.start.about.lora["rows"], ours.start.about.lora.get("settings", {})
        maybe_blank = set() if ours.start.is_own else framing.difference(rows)
    else:
        settings = lora_settings(ours.source, empty, options)
    if saved and saved.adapts(table_names(empty)):
        maybe_blank = set()
    adapter = LoraSpec(options, config.task, rows, pairs, settings, start=saved)
    is_fork = bool(ours.start and not ours.start.is_own)
    return replace(recipe, adapter=adapter, maybe_blank=tuple(sorted(maybe_blank)), is_fork=is_fork)


def _tell_limits(ours: Outline, empty: Any, adapter: LoraSpec) -> None:
    """Say, before the first step, what this adapter cannot hold."""
    name, experts = ours.config.model.name, stacked_experts(empty)
    if experts and not any(hasattr(module, "parameter_name") for module in empty.modules()):
        reason = ": PEFT has no --lora-dropout for them" if adapter.options.dropout else ""
        warn(f"the experts of {name} get no adapter, and are not trained{reason}.")
    if experts and ours.config.lora.frozen in ("bf16", "4bit"):
        warn(f"the experts of {name} are no linear layers, so they stay in fp32, and not in {adapter.options.frozen}.")
    unknown = sorted({*ours.data.stop_ids} - {*stops_in(generation_settings(ours.source.origin))})
    if unknown and ours.config.task == "causal":
        warn(
            f"the base model does not stop on the ids {unknown}. The merged model will. PEFT's loader reads the base's "
            "stops, so give its `generate` the adapter's: eos_token_id=tokenizer.eos_token_id."
        )


def _export(ours: Outline, empty: Any) -> Export:
    config, data, tokenizer = ours.config, ours.data, used_tokenizer(ours.data, ours.tokenizer)
    assert config.save_dtype
    if config.task == "translation":
        tokenizer = replace(tokenizer, files=with_settings(tokenizer.files, max_length=config.plan.max_length))
    if isinstance(data, Stored):
        encodings = [Encoding.of(part.data.store.manifest) for part in data.mixture.parts]
    else:
        encodings = [Encoding(data.ledgers[0], config.data.template_args or (), config.data.document_end)]
    tokenizer = served(tokenizer, encodings, data.stop_ids, from_scratch=config.model.from_scratch)
    export = plan_export(ours.source, empty, tokenizer, data.stop_ids, config.save_dtype, config.search)
    stops = tokenizer.hf_tokenizer.convert_ids_to_tokens(data.stop_ids)
    return export.with_card(card(config, ours.definition.steps, ours.definition.first_step, data.ledgers, stops))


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
        precision=ranks.run_on_rank_zero(
            lambda: devices.choose_precision(given.precision, device, given.gpu_precision)
        ),
        compile=compile,
    )


def chosen(machine: TrainingMachineOptions, ranks: Ranks, device: torch.device) -> dict[str, Any]:
    kind = ranks.run_on_rank_zero(lambda: torch.cuda.get_device_name(device) if device.type == "cuda" else device.type)
    layout = [kind, ranks.size, shard_count(machine, ranks.size), machine.activation_checkpointing]
    return {"layout": layout, **{name: getattr(machine, name) for name in ("precision", "micro_tokens", "compile")}}
