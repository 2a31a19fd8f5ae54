"""Encoder-decoders, such as Marian and T5: a decoder that also sees an encoded source."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForSeq2SeqLM, PreTrainedConfig, PreTrainedModel

from padless.batching.micro_batch import MicroBatch
from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.models.adapters import hf_lm_head
from padless.models.kinds.base import ModelKind, PassOptions, PassOutput, call_model, loads, select_rows, token_inputs
from padless.models.patches import flat_seq2seq
from padless.nn.attention.hook import Unsupported
from padless.nn.attention.metadata import AttentionMetadata
from padless.nn.head import LogitRule
from padless.planning.host_batch import HostBatch


class EncoderDecoder(ModelKind):
    description = "an encoder-decoder"
    advice = "Give --model one such as google-t5/t5-small, or the preset transformer-base."
    is_causal = False
    peft_task_type = "SEQ_2_SEQ_LM"
    cpu_micro_tokens = 4096

    def auto_class(self, config: PreTrainedConfig) -> Any | None:
        return AutoModelForSeq2SeqLM if config.is_encoder_decoder and loads(AutoModelForSeq2SeqLM, config) else None

    def prepare(self, model: PreTrainedModel, rule: LogitRule | None) -> LogitRule | None:
        if not flat_seq2seq.is_marian_like(model):
            return rule
        for stack in (model.get_encoder(), model.get_decoder()):
            stack.embed_positions.requires_grad_(False)  # Loading leaves the sinusoids trainable; saving drops them.
        # The decoder starts from the padding's embedding. CTranslate2 takes that for zero, so it must not move.
        return rule and replace(rule, held_row=model.config.pad_token_id)

    def run(self, model: PreTrainedModel, batch: MicroBatch, options: PassOptions) -> PassOutput:
        source = batch.source or batch  # A filler has one side.
        if batch.padded:
            inputs = token_inputs(source, options) | {"decoder_input_ids": _padded_decoder_ids(model, batch)}
        elif not flat_seq2seq.has_flat_layers(model):
            inputs = _packed_inputs(model, source, batch)
        elif options.skips_head:
            return select_rows(flat_seq2seq.decoder_states(model, source, batch), batch, options)
        else:
            raise Unsupported("its head is no linear layer")
        rows, _ = call_model(model, inputs | {"use_cache": False}, options)
        return select_rows(rows, batch, options)

    def random_batch(self, model: PreTrainedModel, lengths: Integers, draws: np.random.Generator) -> HostBatch:
        """`lengths` are those of both sides together."""
        target_lengths = np.maximum(lengths // 2, 1)
        source_lengths = np.maximum(lengths - target_lengths - np.arange(len(lengths)) % 2, 1)
        size = min(len(model.get_input_embeddings().weight), len(hf_lm_head(model).weight))
        known = np.setdiff1d(range(size), getattr(model.config, "pad_token_id", None) or 0)
        source_ids = draws.choice(known, source_lengths.sum())
        labels = draws.choice(known, target_lengths.sum())
        source = HostBatch(source_lengths, source_ids, np.full_like(source_ids, NO_LABEL))
        return HostBatch(target_lengths, np.roll(labels, 1), labels, source=source)

    def reference_loss(self, model: PreTrainedModel, sequence: HostBatch, rule: LogitRule | None) -> Tensor:
        assert sequence.source
        ids = torch.from_numpy(sequence.source.ids)[None].to(model.device)
        labels = torch.from_numpy(sequence.labels)[None].to(model.device)
        with ExitStack() as hooks:
            if rule and rule.held_row is not None:
                head = model.get_output_embeddings()
                hooks.enter_context(head.register_forward_hook(partial(_hold_row, rule.held_row)))
            logits = model(input_ids=ids, labels=labels, use_cache=False).logits[0]
        return F.cross_entropy(logits.float(), labels[0], reduction="sum")


def _packed_inputs(model: PreTrainedModel, source: MicroBatch, target: MicroBatch) -> dict[str, Any]:
    """Run the encoder, and return the model's arguments for the rest. Each stack gets the boundaries of its side."""
    source_metadata, target_metadata = AttentionMetadata.paired(source, target)
    encoded = model.get_encoder()(
        input_ids=source.input_ids.view(1, -1),
        position_ids=source.position_ids.view(1, -1),
        attention_metadata=source_metadata,
    )
    return {
        "encoder_outputs": encoded,
        "decoder_input_ids": _packed_decoder_ids(model, target).view(1, -1),
        "decoder_position_ids": target.position_ids.view(1, -1),
        "attention_metadata": target_metadata,
    }


def _packed_decoder_ids(model: PreTrainedModel, batch: MicroBatch) -> Tensor:
    """Return the flat targets, each shifted behind the token from which this model's decoder starts."""
    if not len(batch.targets):
        return batch.input_ids
    if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return batch.input_ids.masked_fill(batch.position_ids == 0, model.config.decoder_start_token_id)
    edges = batch.cu_seqlens[: batch.num_sequences + 1].long()
    last_labels = batch.labels[edges[1:] - 1]  # mBART starts from these,
    last_labels = last_labels.where(last_labels != NO_LABEL, batch.targets.ids[0])  # and fails where there is none.
    starts = model.prepare_decoder_input_ids_from_labels(labels=last_labels[:, None])
    return batch.input_ids.index_copy(0, edges[:-1], starts[:, 0])


def _padded_decoder_ids(model: PreTrainedModel, batch: MicroBatch) -> Tensor:
    """Return the padded targets, shifted behind the token from which this model's decoder starts."""
    rows = (len(batch.lengths), -1)
    ids = batch.input_ids.view(rows)
    if batch.source is None:
        return ids
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):  # mBART starts from a target's last token.
        return model.prepare_decoder_input_ids_from_labels(labels=batch.labels.view(rows))
    return ids.index_fill(1, ids.new_zeros(1), model.config.decoder_start_token_id)


def _hold_row(row: int, head: nn.Linear, arguments: tuple[Tensor], logits: Tensor) -> Tensor:
    """Return the same logits, through which that row of the head's weight gets no gradient."""
    held = arguments[0] @ head.weight[row, :, None].detach()
    return torch.cat([logits[..., :row], held, logits[..., row + 1 :]], -1)
