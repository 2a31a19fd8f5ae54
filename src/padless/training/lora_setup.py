"""Which adapter a run trains."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from padless.config.options import LoraOptions, Precision
from padless.errors import need_extra, warn
from padless.models.adapters import LoraSpec
from padless.models.decoding import generation_settings, stops_in
from padless.models.lora_targets import chosen_settings, holds_any, stacked_experts, table_names
from padless.models.second import frozen_type
from padless.models.source import ModelSource
from padless.training.model_setup import ModelSettings
from padless.training.resolve import ResolvedRun

_OF_THE_FILE = ("inference_mode", "peft_version", "auto_mapping")  # PEFT writes these anew.


def with_lora(
    settings: ModelSettings, run: ResolvedRun, empty: PreTrainedModel, precision: Precision | None
) -> ModelSettings:
    """Add the run's adapter to the settings. From a checkpoint on, it has the layers and rows that were trained."""
    source = run.source
    if run.config.lora.frozen == "4bit":
        need_extra("4bit", "bitsandbytes", "--frozen-dtype 4bit")
    new = new_lora(source, empty, run.config.lora, precision)

    framing = set(run.data.stop_ids)
    if any(ledger.chats for ledger in run.data.ledgers):
        framing.update(run.tokenizer.written_ids())
    rows = list(source.added_ids)
    maybe_blank = framing.union(source.added_ids)
    saved = source.adapter
    if saved:
        rows = sorted({*rows, *saved.rows})
        maybe_blank.difference_update(saved.rows)
    if run.start and run.start.checkpoint.lora:
        rows = run.start.checkpoint.lora["rows"]
        peft_settings = run.start.checkpoint.lora.get("settings", {})
        maybe_blank = set() if run.start.is_own else framing.difference(rows)
    else:
        peft_settings = new.settings
    if saved and saved.adapts(table_names(empty)):
        maybe_blank = set()

    lora = replace(new, rows=rows, pairs=settings.pair_head, settings=peft_settings, start=saved)
    is_fork = run.start is not None and not run.start.is_own
    return replace(settings, lora=lora, maybe_blank=tuple(sorted(maybe_blank)), is_fork=is_fork)


def new_lora(
    source: ModelSource, empty: PreTrainedModel, options: LoraOptions, precision: Precision | None
) -> LoraSpec:
    """Return the adapter that these options ask for, as far as no data and no checkpoint has a say."""
    settings = _new_settings(source, empty, options)
    quantization = source.four_bit or {}
    # NF4 weights come back to their own values when they are quantized again. DoRA needs them whole.
    stays_4bit = quantization.get("bnb_4bit_quant_type") == "nf4" and not settings.get("use_dora")
    options = replace(options, frozen=options.frozen or ("4bit" if stays_4bit else frozen_type(precision)))
    unquantized = list(quantization.get("llm_int8_skip_modules") or ())
    if quantization:  # transformers has left these whole too, such as T5's `wo`.
        unquantized += sorted(empty._keep_in_fp32_modules or ())
    return LoraSpec(options, source.kind.peft_task_type, rows=[], settings=settings, unquantized=unquantized)


def _new_settings(source: ModelSource, model: PreTrainedModel, options: LoraOptions) -> dict[str, Any]:
    """Return the settings of the source's own adapter, or else those that the options choose."""
    if source.adapter:
        own = {name: value for name, value in source.adapter.settings.items() if name not in _OF_THE_FILE}
        return own | {"base_model_name_or_path": source.origin.address, "revision": source.origin.revision}
    return chosen_settings(model, options)


def _has_idle_experts(adapted: PreTrainedModel) -> bool:
    """Return whether it has experts, stacked or as DBRX's in one matrix, and nothing of them is trained."""
    holders = {"experts", *(stack.rpartition(".")[0].replace(".base_layer", "") for stack in stacked_experts(adapted))}
    weights = [weight for name, weight in adapted.named_parameters() if holds_any(name, holders)]
    return bool(weights) and not any(weight.requires_grad for weight in weights)


def warn_of_limits(run: ResolvedRun, adapted: PreTrainedModel, lora: LoraSpec) -> None:
    """Say, before the first step, what this adapter cannot hold."""
    name = run.config.model.name
    if _has_idle_experts(adapted) and not lora.options.targets:
        reason = ": PEFT has no --lora-dropout for them" if lora.options.dropout else ""
        warn(f"the experts of {name} get no adapter, and are not trained{reason}.")
    unknown = sorted(set(run.data.stop_ids) - set(stops_in(generation_settings(run.source.origin))))
    if unknown and run.source.kind.writes_text:
        warn(
            f"the base model does not stop on the ids {unknown}. The merged model will. PEFT's loader reads the base's "
            "stops, so give its `generate` the adapter's: eos_token_id=tokenizer.eos_token_id."
        )
