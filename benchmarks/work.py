"""The tokens and FLOPs of some steps: of their sequences, and of the trees that their common prefixes make.

Nothing of padless is used, so these figures can check its own.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from benchmarks.workloads import NO_LABEL, Sequence, Workload, token_count


@dataclass(frozen=True)
class Work:
    """FLOPs are forward and backward: 6 for each weight used, or 4 if it is frozen, and 12 x width for a key seen."""

    tokens: int
    flops: float
    tree_tokens: int  # With each common prefix of a step counted once.
    tree_flops: float

    def flops_of(self, computed_tokens: int) -> float:
        """Return the FLOPs of a run that computed so many tokens, taking those outside the trees as average ones."""
        return float(np.interp(computed_tokens, [self.tree_tokens, self.tokens], [self.tree_flops, self.flops]))


def work_of(workload: Workload, steps: list[list[Sequence]]) -> Work:
    config = workload.architecture.config()
    sequences = [sequence for step in steps for sequence in step]
    tokens = token_count(workload.task, sequences)
    lengths = np.array([len(sequence["input_ids"]) for sequence in sequences])
    targets = sum(label != NO_LABEL for sequence in sequences for label in sequence["labels"])
    width = config.hidden_size
    per_weight = 4 if workload.lora_rank else 6
    if workload.task == "preference":
        per_weight += 2  # For the reference.
    outputs = config.num_labels if workload.task in ("reward", "classification") else config.vocab_size
    head = per_weight * outputs * width * targets

    if workload.task == "translation":
        target_lengths = np.array([len(sequence["labels"]) for sequence in sequences])
        flops = head + _translation_flops(config, lengths, target_lengths)
        return Work(tokens, flops, tokens, flops)
    if workload.architecture.family == "masked":
        layer_weights = 4 * width**2 + 2 * width * config.intermediate_size
        layer_flops = per_weight * layer_weights * tokens + 12 * width * float((lengths**2).sum())
        flops = head + config.num_hidden_layers * layer_flops
        return Work(tokens, flops, tokens, flops)

    layer_weights, attention_width = _causal_layers(workload)

    def causal_flops(lengths: np.ndarray) -> float:
        return per_weight * layer_weights * float(lengths.sum()) + 12 * attention_width * float((lengths**2).sum()) / 2

    shared = np.array([length for step in steps for length in _shared_lengths(step)], np.int64)
    flops = head + causal_flops(lengths)
    tree_flops = flops - causal_flops(shared)
    if workload.teacher:
        taught = work_of(replace(workload, architecture=workload.teacher, teacher=None), steps)
        flops += taught.flops / 3  # It has only a forward pass.
        tree_flops += taught.tree_flops / 3
    return Work(tokens, flops, tokens - int(shared.sum()), tree_flops)


def _causal_layers(workload: Workload) -> tuple[int, int]:
    """Return the weights of all layers' matrices, and the width of all their attention. A scan counts for nothing."""
    model = workload.architecture.model("meta")
    weights = sum(weight.numel() for weight in model.base_model.layers.parameters() if weight.ndim == 2)
    attending = sum(hasattr(layer, "self_attn") for layer in model.base_model.layers)
    return weights, attending * model.config.num_attention_heads * model.config.head_dim


def _shared_lengths(step: list[Sequence]) -> list[int]:
    """In the order of their ids, each sequence shares most with the one before."""
    in_order = sorted(sequence["input_ids"] for sequence in step)
    return [_common_length(first, second) for first, second in pairwise(in_order)]


def _common_length(first: list[int], second: list[int]) -> int:
    length = min(len(first), len(second))
    return int(np.cumprod(np.equal(first[:length], second[:length])).sum())


def _translation_flops(config, source_lengths: np.ndarray, target_lengths: np.ndarray) -> float:
    """Cross-attention's keys and values are the source's work, so a token of either side meets as many weights."""
    width = config.d_model
    is_t5 = config.model_type == "t5"
    layer_weights = 6 * width**2 + 2 * width * (config.d_ff if is_t5 else config.decoder_ffn_dim)
    keys_seen = source_lengths**2 + target_lengths**2 / 2 + source_lengths * target_lengths
    layer_flops = 6.0 * layer_weights * (source_lengths + target_lengths).sum() + 12 * width * keys_seen.sum()
    return float(config.num_hidden_layers * layer_flops)
