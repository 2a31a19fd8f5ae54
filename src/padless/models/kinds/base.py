"""What every kind of model answers, and what they share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput

from padless.batching.micro_batch import MicroBatch
from padless.data.store.index import Integers
from padless.errors import UserError
from padless.models.balance import Routing
from padless.models.head_hooks import capture_hidden_states, logits_of
from padless.nn.attention.metadata import AttentionMetadata
from padless.nn.context_parallel import ALONE, ContextGroup
from padless.nn.head import LogitRule
from padless.nn.trunks import TrunkTensors
from padless.planning.host_batch import HostBatch


@dataclass(frozen=True)
class PassOptions:
    """What is wanted of one forward pass."""

    skips_head: bool  # Stop before the vocabulary head, which the caller then runs in chunks.
    hidden_indices: Tensor | None = None  # Tokens whose last hidden states are wanted too.
    routing: bool = False  # Of a mixture of experts,
    balances: bool = False  # with the gradient that its balance loss needs.
    all_tokens: bool = False  # Compute even the states that nothing uses.
    trunks: TrunkTensors | None = None
    context: ContextGroup = ALONE  # The model runs on this rank's slice of the tokens.


@dataclass(frozen=True)
class PassOutput:
    at_targets: Tensor  # [targets, hidden], what enters the head; or, if that was not skipped, the logits.
    hidden_states: Tensor | None = None  # [len(hidden_indices), hidden]
    routing: Routing | None = None


class ModelKind(ABC):
    description: ClassVar[str]  # Ends the sentence "It is not ...".
    advice: ClassVar[str]  # For someone who gave another kind of model.
    is_causal: ClassVar[bool]  # Whether the model is one stack in which no token sees a later one.
    peft_task_type: ClassVar[str | None]
    has_vocabulary_head: ClassVar[bool] = True  # If not, it has one for labels.
    classifies_tokens: ClassVar[bool] = True  # Whether its head gives logits for each token, or for each sequence.
    has_presets: ClassVar[bool] = True
    may_lack_head: ClassVar[bool] = False  # Whether a checkpoint of the body alone gets a fresh vocabulary head.
    # More only costs memory. What a pass spends on the weights counts for more with less work a token.
    cpu_micro_tokens: ClassVar[int]

    @property
    def writes_text(self) -> bool:
        """Whether it is a causal language model, which must be told where to stop."""
        return self.is_causal and self.has_vocabulary_head

    @abstractmethod
    def auto_class(self, config: PreTrainedConfig) -> Any | None:
        """Return the transformers class that loads this config with this kind's head, or None for another kind."""

    @abstractmethod
    def run(self, model: PreTrainedModel, batch: MicroBatch, options: PassOptions) -> PassOutput:
        """Call the model on a micro-batch, flat or padded."""

    @abstractmethod
    def random_batch(self, model: PreTrainedModel, lengths: Integers, draws: np.random.Generator) -> HostBatch:
        """Return sequences of random tokens, with every input that this kind takes."""

    @abstractmethod
    def reference_loss(self, model: PreTrainedModel, sequence: HostBatch, rule: LogitRule | None) -> Tensor:
        """Return `probe_loss` of one sequence, summed, from an ordinary call of the model."""

    def model_class(self, config: PreTrainedConfig, trust_remote_code: bool) -> Any:
        """Return the class that padless builds and loads the model with."""
        return self.auto_class(config)

    def measured_on(self, model: PreTrainedModel) -> "ModelKind":
        """Return this kind, with any shortcut that a trial of the unpatched model shows to be open."""
        return self

    def prepare(self, model: PreTrainedModel, rule: LogitRule | None) -> LogitRule | None:
        """Freeze what must never be trained, in any layout. Return the head's rule, with any row that is frozen."""
        return rule

    def mismatch(self, name: str, evidence: str) -> UserError:
        """Return the error for a model that is not of this kind."""
        return UserError(f"{name}: is not {self.description} ({evidence}). {self.advice}")


def loads(auto_class: Any, config: PreTrainedConfig) -> bool:
    """Return whether one of transformers' auto classes knows this config, itself or through the model's own code."""
    return type(config) in auto_class._model_mapping or auto_class.__name__ in getattr(config, "auto_map", {})


def as_row(values: Tensor, options: PassOptions) -> Tensor:
    """Return [1, tokens]: the values of the tokens that this rank computes."""
    return options.context.own_tokens(values.view(-1)).view(1, -1)


def token_inputs(batch: MicroBatch, options: PassOptions, first_position: int = 0) -> dict[str, Any]:
    """Return a transformers model's arguments in the batch's layout."""
    if batch.padded:
        rows = (len(batch.lengths), -1)
        return {"input_ids": batch.input_ids.view(rows), "attention_mask": (batch.segment_ids >= 0).long().view(rows)}
    inputs: dict[str, Any] = {
        "input_ids": as_row(batch.input_ids, options),
        "position_ids": as_row(batch.position_ids, options) + first_position,
        "attention_metadata": AttentionMetadata.of(batch, options.context),
    }
    # Trunks break a compiled layer's graph. As an argument that other passes lack, they get a compilation of their
    # own. Inside the metadata they would go unnoticed, and all later passes would run the broken graph.
    if options.trunks:
        inputs["trunks"] = options.trunks
    return inputs


def call_model(model: PreTrainedModel, inputs: dict[str, Any], options: PassOptions) -> tuple[Tensor, ModelOutput]:
    """Return a row for each token, of what enters the head or else of the logits; and the model's own output."""
    if options.skips_head:
        hidden, output = capture_hidden_states(model, inputs)
        return hidden.flatten(0, 1), output
    output = model(**inputs)
    return logits_of(output).flatten(0, 1), output


def select_rows(rows: Tensor, batch: MicroBatch, options: PassOptions) -> PassOutput:
    """Return the wanted ones of the rows that `call_model` gave."""
    if options.hidden_indices is None:
        (at_targets,) = rows_at(rows, [batch.targets.indices], options)
        return PassOutput(at_targets)
    if not options.skips_head:
        raise UserError("This task needs hidden states, and the model's head is no linear layer. Give another model.")
    at_targets, hidden_states = rows_at(rows, [batch.targets.indices, options.hidden_indices], options)
    return PassOutput(at_targets, hidden_states)


def rows_at(rows: Tensor, wanted: list[Tensor], options: PassOptions) -> list[Tensor]:
    """Return the rows at each of these tensors of tokens, which may lie in a trunk or on another rank."""
    of_trunks = []
    if options.trunks:
        rows = options.trunks.joined("rows", rows)
        of_trunks = options.trunks.sizes("rows")
    return [options.context.select(rows, indices, of_trunks) for indices in wanted]


def ask_for_only(used: Tensor, inputs: dict[str, Any], options: PassOptions, *, are_first: bool = False) -> None:
    """Tell the last layer that only these tokens' states are used. It may then return those alone."""
    metadata = inputs.get("attention_metadata")
    if metadata and not options.all_tokens and not options.trunks and 0 < len(used) < inputs["input_ids"].numel():
        metadata.used_indices = used
        metadata.first_tokens = metadata.of_first_tokens() if are_first else None


def plain_cross_entropy(model: PreTrainedModel, sequence: HostBatch, **inputs: object) -> Tensor:
    """Return one sequence's summed cross-entropy, from the model's own logits."""
    ids = torch.from_numpy(sequence.ids).to(model.device)
    labels = torch.from_numpy(sequence.labels).to(model.device)
    logits = logits_of(model(input_ids=ids[None], **inputs))
    return F.cross_entropy(logits[0].float(), labels, reduction="sum")
