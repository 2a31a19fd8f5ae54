"""Encoders and decoders with a head for labels: of each token, or of each sequence.

A sequence head takes a row of states for each sequence, which a flat micro-batch has not. So the body runs first, and
then the model's own `forward` runs with the body's place taken by the states that its head reads, in rows.
"""

import copy
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import ModelOutput

from padless.batching.micro_batch import MicroBatch, on_device
from padless.data.encoding.ready import NO_LABEL
from padless.data.store.index import Integers
from padless.models.head_hooks import forward_replaced
from padless.models.kinds.base import ModelKind, PassOptions, PassOutput, ask_for_only, loads, rows_at
from padless.models.kinds.decoder import Decoder
from padless.models.kinds.encoder import Encoder, token_types
from padless.models.layers import trial_inputs
from padless.nn.head import LogitRule
from padless.planning.host_batch import HostBatch


class Classifier(ModelKind):
    """The first base of a kind whose second is the kind of its body."""

    advice = "Give --model an encoder such as FacebookAI/roberta-base, or a decoder such as HuggingFaceTB/SmolLM2-135M."
    has_vocabulary_head = False
    loader: ClassVar[Any]  # transformers' auto class.

    @classmethod
    def is_its_class(cls, name: str) -> bool:
        """Return whether a transformers class of this name has such a head."""
        return name.endswith(cls.loader.__name__.removeprefix("AutoModel"))

    def auto_class(self, config: PreTrainedConfig) -> Any | None:
        has_body = super().auto_class(config) is not None  # type: ignore[safe-super]
        return self.loader if has_body and loads(self.loader, config) else None

    def model_class(self, config: PreTrainedConfig, trust_remote_code: bool) -> Any:
        return self.loader

    def reference_loss(self, model: PreTrainedModel, sequence: HostBatch, rule: LogitRule | None) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": on_device(sequence.ids, model.device)[None]}
        if self.is_causal:
            inputs["use_cache"] = False
        else:
            inputs |= token_types(model, on_device(np.asarray(sequence.token_type_ids), model.device)[None])
        logits = model(**inputs).logits[0].expand(len(sequence.ids), -1)  # [tokens, labels]
        labels = on_device(sequence.labels, model.device)
        is_target = labels != NO_LABEL
        return stand_in_loss(logits[is_target], labels[is_target])


def stand_in_loss(logits: Tensor, target_ids: Tensor) -> Tensor:
    """Return the probe's loss of [targets, labels]. Each logit is pulled up, by its own amount, so that none cancel."""
    angles = target_ids[:, None] + torch.arange(logits.shape[1], device=logits.device)
    return (logits.float() - 2 - angles.cos()).square().sum()


class TokenClassifier(Classifier):
    """Its body's kind runs it, as it does any model whose own head computes the logits."""

    description = "a model that transformers gives a token classification head"
    peft_task_type: ClassVar[str | None] = "TOKEN_CLS"
    loader = AutoModelForTokenClassification


class SequenceClassifier(Classifier):
    description = "a model that transformers gives a sequence classification head"
    peft_task_type: ClassVar[str | None] = "SEQ_CLS"
    classifies_tokens = False
    loader = AutoModelForSequenceClassification

    @abstractmethod
    def inputs(self, model: PreTrainedModel, batch: MicroBatch, options: PassOptions) -> dict[str, Any]:
        """Return the model's arguments in the batch's layout."""

    @abstractmethod
    def read_tokens(self, model: PreTrainedModel, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        """Return [sequences, width]: the tokens whose states the head reads; and, unless all are, which are real."""

    def run(self, model: PreTrainedModel, batch: MicroBatch, options: PassOptions) -> PassOutput:
        inputs = self.inputs(model, batch, options)
        if batch.padded:
            return PassOutput(self.padded_logits(model, inputs)[: batch.num_sequences])
        own = options.context.own(batch.num_sequences)
        tokens, mask = self.read_tokens(model, batch)
        tokens = tokens[own]
        if mask is None:
            ask_for_only(tokens.flatten(), inputs, options, are_first=not self.is_causal)
        output = model.base_model(**inputs)
        states = output[0].flatten(0, 1)
        if len(states) == inputs["input_ids"].numel():  # Else the last layer has left out the others already.
            states = rows_at(states, [tokens.flatten()], options)[0]
        states = states.unflatten(0, tokens.shape).float()
        # The head is small, and in half precision many scores would tie.
        with torch.autocast(states.device.type, enabled=False):
            return PassOutput(_head_logits(model, output, states, None if mask is None else mask[own]))

    def padded_logits(self, model: PreTrainedModel, inputs: dict[str, Any]) -> Tensor:
        return model(**inputs).logits


class EncoderWithTokenHead(TokenClassifier, Encoder):
    pass


class DecoderWithTokenHead(TokenClassifier, Decoder):
    pass


class EncoderWithSequenceHead(SequenceClassifier, Encoder):
    inputs = Encoder.inputs

    def __init__(self, *, reads_first_alone: bool = False) -> None:
        self._reads_first_alone = reads_first_alone

    @torch.no_grad()
    def measured_on(self, model: PreTrainedModel) -> ModelKind:
        output = model.base_model(**trial_inputs(model, 3))
        states = output[0].clone()
        states[:, 1:] = torch.nan
        logits = _head_logits(model, output, states, None)
        return EncoderWithSequenceHead(reads_first_alone=bool(logits.isfinite().all()))

    def read_tokens(self, model: PreTrainedModel, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        edges = batch.cu_seqlens[: batch.num_sequences + 1, None].long()
        firsts = edges[:-1]
        if self._reads_first_alone:
            return firsts, None
        tokens = firsts + torch.arange(batch.max_seqlen, device=firsts.device)
        is_real = tokens < edges[1:]
        return tokens.where(is_real, firsts), is_real


class DecoderWithSequenceHead(SequenceClassifier, Decoder):
    """It reads the last token that is not the config's `pad_token_id`, as transformers does."""

    inputs = Decoder.inputs

    def read_tokens(self, model: PreTrainedModel, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        device = batch.input_ids.device
        ids = on_device(batch.shared.sequences.ids, device) if batch.shared else batch.input_ids.view(-1)
        lengths = (batch.shared.sequences if batch.shared else batch).lengths[: batch.num_sequences]
        ends = lengths.cumsum()
        tokens = on_device(ends - 1, device)
        if _pad_id(model) is not None:
            latest_read = (torch.arange(len(ids), device=device) * (ids != _pad_id(model))).cummax(0).values
            tokens = latest_read[tokens].maximum(on_device(ends - lengths, device))
        if batch.shared:
            tokens = on_device(batch.shared.tree.places, device)[tokens]
        return tokens[:, None], None

    def padded_logits(self, model: PreTrainedModel, inputs: dict[str, Any]) -> Tensor:
        ids = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, _pad_id(model) or 0)
        return model(**inputs | {"input_ids": ids}).logits

    def random_batch(self, model: PreTrainedModel, lengths: Integers, draws: np.random.Generator) -> HostBatch:
        sequences = super().random_batch(model, lengths, draws)
        pad_id = _pad_id(model)
        if pad_id is not None and 0 <= pad_id < model.config.get_text_config().vocab_size:
            sequences.ids[-1] = pad_id
        return sequences


def _pad_id(model: PreTrainedModel) -> int | None:
    return getattr(model.config.get_text_config(), "pad_token_id", None)


def _head_logits(model: PreTrainedModel, output: ModelOutput, states: Tensor, mask: Tensor | None) -> Tensor:
    """Return the model's logits, had its body's `output` held these states, [sequences, width, hidden]."""
    body = model.base_model
    output = copy.copy(output)
    output.last_hidden_state = states
    if hasattr(body, "pooler_activation"):
        output.pooler_output = body.pooler_activation(body.pooler(states[:, 0]))
    elif getattr(body, "pooler", None) is not None:
        output.pooler_output = body.pooler(states)
    ids = torch.zeros(states.shape[:2], dtype=torch.long, device=states.device)
    with forward_replaced(body, lambda *_, **__: output), _with_some_pad_id(model):
        return model(input_ids=ids, attention_mask=None if mask is None else mask.long()).logits


@contextmanager
def _with_some_pad_id(model: PreTrainedModel) -> Iterator[None]:
    """A decoder without one refuses more than one row, though these hold no padding."""
    if _pad_id(model) is not None:
        yield
        return
    config = model.config.get_text_config()
    config.pad_token_id = 0
    try:
        yield
    finally:
        config.pad_token_id = None
