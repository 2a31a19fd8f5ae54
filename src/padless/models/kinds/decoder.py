"""Decoders, such as Llama and GPT-2: each token sees those before it."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig, PreTrainedModel

from padless.batching.micro_batch import MicroBatch
from padless.data.store.index import Integers
from padless.models.balance import router_inputs, routing_of
from padless.models.encoders import first_position
from padless.models.kinds.base import (
    ModelKind,
    PassOptions,
    PassOutput,
    as_row,
    call_model,
    loads,
    plain_cross_entropy,
    select_rows,
    token_inputs,
)
from padless.nn.head import LogitRule
from padless.planning.host_batch import HostBatch


class Decoder(ModelKind):
    description = "a causal language model"
    advice = (
        "Give --model a decoder that predicts the next token, such as HuggingFaceTB/SmolLM2-135M. An encoder takes "
        "--task masked, and an encoder-decoder --task translation."
    )
    is_causal = True
    peft_task_type: ClassVar[str | None] = "CAUSAL_LM"
    has_presets = False
    cpu_micro_tokens = 1024

    def auto_class(self, config: PreTrainedConfig) -> Any | None:
        if config.is_encoder_decoder:
            return None
        # A multimodal model is loaded whole, so that it is saved whole. Text alone gives its other parts no gradient.
        is_multimodal = config.get_text_config() is not config
        is_causal = loads(AutoModelForCausalLM, config)
        if (is_multimodal or not is_causal) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
        return AutoModelForCausalLM if is_causal else None

    def inputs(self, model: PreTrainedModel, batch: MicroBatch, options: PassOptions) -> dict[str, Any]:
        """Return the model's arguments in the batch's layout."""
        inputs = token_inputs(batch, options, first_position(model))
        inputs.update(router_inputs(model, wanted=options.routing), use_cache=False)
        if not batch.padded:  # For recurrent layers that take boundaries. The probe finds out whether they do.
            inputs["seq_idx"] = as_row(batch.segment_ids, options)
            inputs["cu_seq_lens_q"] = batch.cu_seqlens
        return inputs

    def run(self, model: PreTrainedModel, batch: MicroBatch, options: PassOptions) -> PassOutput:
        inputs = self.inputs(model, batch, options)
        rows, output = call_model(model, inputs, options)
        selected = select_rows(rows, batch, options)
        if options.routing and isinstance(getattr(output, "aux_loss", None), Tensor):
            logits = [each if options.balances else each.detach() for each in output.router_logits]
            routing = routing_of(model, logits, batch, options.trunks, options.context)
            return replace(selected, routing=routing)
        return selected

    def random_batch(self, model: PreTrainedModel, lengths: Integers, draws: np.random.Generator) -> HostBatch:
        ids = draws.integers(model.config.get_text_config().vocab_size, size=lengths.sum())
        if first_position(model):  # RoBERTa gives its padding token no position, and no sequence holds one.
            ids[ids == first_position(model) - 1] = first_position(model)
        return HostBatch.shifted(ids, np.ones(len(ids), bool), lengths)

    def reference_loss(self, model: PreTrainedModel, sequence: HostBatch, rule: LogitRule | None) -> Tensor:
        return plain_cross_entropy(model, sequence, use_cache=False)
