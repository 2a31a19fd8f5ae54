"""Encoders, such as BERT: each token sees its whole sequence."""

import copy
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from padless.batching.micro_batch import MicroBatch
from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.models.encoders import first_position, pair_head, with_pair_head
from padless.models.kinds.base import (
    ModelKind,
    PassOptions,
    PassOutput,
    as_row,
    ask_for_only,
    call_model,
    loads,
    plain_cross_entropy,
    token_inputs,
)
from padless.nn.head import LogitRule
from padless.planning.host_batch import HostBatch
from padless.planning.sequences import places_in_runs


class Encoder(ModelKind):
    description = "a masked language model"
    advice = "Give --model an encoder such as google-bert/bert-base-uncased, or leave out --task masked."
    is_causal = False
    peft_task_type: ClassVar[str | None] = None
    may_lack_head = True
    cpu_micro_tokens = 2048

    def auto_class(self, config: PreTrainedConfig) -> Any | None:
        if config.is_encoder_decoder or getattr(config, "is_decoder", False):
            return None
        return AutoModelForMaskedLM if loads(AutoModelForMaskedLM, config) else None

    def model_class(self, config: PreTrainedConfig, trust_remote_code: bool) -> Any:
        with torch.device("meta"):
            model = AutoModelForMaskedLM.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)
        masked_lm_class: type = type(model)
        return with_pair_head(masked_lm_class)

    def inputs(self, model: PreTrainedModel, batch: MicroBatch, options: PassOptions) -> dict[str, Any]:
        """Return the model's arguments in the batch's layout."""
        inputs = token_inputs(batch, options, first_position(model))
        if batch.token_type_ids is not None:
            inputs |= token_types(model, as_row(batch.token_type_ids, options).view_as(inputs["input_ids"]))
        return inputs

    def run(self, model: PreTrainedModel, batch: MicroBatch, options: PassOptions) -> PassOutput:
        inputs = self.inputs(model, batch, options)
        tokens = inputs["input_ids"].numel()
        targets = len(batch.targets)
        used = batch.targets.indices
        if options.hidden_indices is not None and len(options.hidden_indices):
            used = torch.cat([used, options.hidden_indices])
        ask_for_only(used, inputs, options)
        states = []

        def keep_targets(_body: nn.Module, _arguments: object, output: ModelOutput) -> None:
            """Let all that follows the body see the targets alone."""
            hidden = output.last_hidden_state.flatten(0, 1)
            if len(hidden) == tokens:  # Else the last layer has left out the others already.
                hidden = options.context.select(hidden, used)
            states.append(hidden)
            output.last_hidden_state = hidden[None, :targets]

        with model.base_model.register_forward_hook(keep_targets):
            at_targets, _ = call_model(model, inputs, options)
        return PassOutput(at_targets, None if options.hidden_indices is None else states[0][targets:])

    def random_batch(self, model: PreTrainedModel, lengths: Integers, draws: np.random.Generator) -> HostBatch:
        config = model.config.get_text_config()
        positions = places_in_runs(lengths)
        # RoBERTa gives its padding token no position, and no sequence holds one.
        known = np.setdiff1d(range(config.vocab_size), config.pad_token_id or 0)
        ids, labels = draws.choice(known, (2, len(positions)))
        labels[positions % 2 == 0] = NO_LABEL
        if getattr(config, "mask_token_id", None) is not None:  # ESM scales a sequence by its share of these.
            ids[positions % 8 == 1] = config.mask_token_id
        token_type_ids = (positions > lengths.repeat(lengths) // 2).astype(np.int64)
        sequence_labels = np.arange(len(lengths)) % 2 if pair_head(model) else None
        return HostBatch(lengths, ids, labels, token_type_ids, sequence_labels)

    def reference_loss(self, model: PreTrainedModel, sequence: HostBatch, rule: LogitRule | None) -> Tensor:
        inputs = token_types(model, torch.from_numpy(sequence.token_type_ids)[None].to(model.device))
        loss = plain_cross_entropy(model, sequence, **inputs)
        if sequence.sequence_labels is None:
            return loss
        ids = torch.from_numpy(sequence.ids)[None].to(model.device)
        first_state = model.base_model(input_ids=ids, **inputs)[0][:, 0]
        return loss + F.cross_entropy(first_state.float(), ids.new_tensor(sequence.sequence_labels))


def token_types(model: PreTrainedModel, token_type_ids: Tensor) -> dict[str, Tensor]:
    """Return the argument for them. RoBERTa, DistilBERT and ModernBERT take none, and go by the separator alone."""
    return {"token_type_ids": token_type_ids} if getattr(model.config, "type_vocab_size", 0) > 1 else {}
