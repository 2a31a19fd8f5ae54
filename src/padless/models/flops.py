"""The arithmetic that training needs on real tokens, and the rate at which a device can do it."""

import time
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig, PreTrainedModel

from padless.batching.micro_batch import MicroBatch
from padless.batching.sharing import Sharing
from padless.models.heads import output_layer
from padless.models.layers import layer_stack, weight_count

_REPEATS = 4  # Of a product that is timed.
_LAYER_WIDTHS = 20  # What a layer keeps of a token for the backward pass, over the width of the model.


@dataclass(frozen=True)
class Work:
    """A weight takes 2 FLOPs forward and 2 for each gradient. Adapters, norms, scans and recomputing do not count."""

    per_source_token: float  # Of an encoder-decoder.
    per_token: float  # Any other.
    per_target: float
    per_attended_pair: list[float]  # In each layer, for a query and a key that it sees.
    windows: list[float]  # Of each layer: infinite for full attention, and 0 for a layer that has none.
    causal: bool
    teacher: "Work | None" = None  # What it would take to train. It only runs forward, which is a third of that.

    @staticmethod
    def of(model: PreTrainedModel, *, causal: bool, frozen: bool) -> "Work":
        """Return the work of a model, which needs no weights for this. `frozen` ones get no gradient."""
        text_config = model.config.get_text_config()
        layer_types = getattr(text_config, "layer_types", None) or ["sliding_attention"] * len(layer_stack(model))
        per_attended_pair = []
        windows = []
        for layer_type, config in zip(layer_types, cycle(_layer_configs(model))):
            width = _size(config, "head_dim") * _size(config, "num_attention_heads")
            per_attended_pair.append(12 * (width or model.get_input_embeddings().weight.shape[1]))
            window = _size(config, "sliding_window") or np.inf
            windows.append({"sliding_attention": window, "full_attention": np.inf, "hybrid": np.inf}.get(layer_type, 0))

        source_weights, other_weights = _active_weights(model)
        per_weight = 4 if frozen else 6
        return Work(
            per_source_token=per_weight * source_weights,
            per_token=per_weight * other_weights,
            per_target=per_weight * weight_count(output_layer(model)),
            per_attended_pair=per_attended_pair,
            windows=windows,
            causal=causal,
        )

    def __call__(self, batch: MicroBatch) -> float:
        """Return the FLOPs of a micro-batch's forward and backward pass. Only what it computes counts."""
        return self._own_flops(batch) + (self.teacher(batch) / 3 if self.teacher else 0)

    def _own_flops(self, batch: MicroBatch) -> float:
        offsets, lengths = (values.astype(float) for values in batch.computed_spans)
        flops = self.per_token * lengths.sum() + self.per_target * len(batch.targets)
        if batch.source:
            source_lengths = batch.source.lengths[: batch.num_sequences].astype(float)
            # Half of the layers are taken for each side's.
            pairs = (source_lengths**2 + lengths**2 / 2 + source_lengths * lengths).sum() / 2
            return float(flops + self.per_source_token * source_lengths.sum() + sum(self.per_attended_pair) * pairs)
        pairs_by_layer = self._attended_pairs(offsets + lengths) - self._attended_pairs(offsets)
        return float(flops + np.dot(self.per_attended_pair, pairs_by_layer))

    def _attended_pairs(self, lengths: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return, for each layer, the pairs of a query and a key that it sees in whole sequences of these lengths."""
        beyond_window = np.maximum(lengths - np.array(self.windows)[:, None], 0)  # [layers, sequences]
        return (lengths**2 - beyond_window**2).sum(1) / (2 if self.causal else 1)


def sharing_costs(model: PreTrainedModel, *, keeps_gathered_keys: bool, is_checkpointed: bool = False) -> Sharing:
    """Return the cost model of prefix sharing for a model, which needs no weights for this."""
    work = Work.of(model, causal=True, frozen=False)
    config = _layer_configs(model)[0]
    key_share = _size(config, "num_key_value_heads") / (_size(config, "num_attention_heads") or 1) or 1
    # Memory for a token, in widths of the model. A checkpointed layer keeps its input, and the rest while it runs.
    layers = max(1, len(work.windows))
    token = layers + _LAYER_WIDTHS if is_checkpointed else layers * _LAYER_WIDTHS
    key_and_value = 2 * key_share
    attending = layers - work.windows.count(0)
    # A trunk keeps the inputs of each mixer's convolution and scan, which checkpointing would otherwise drop.
    convolutions = [module for module in layer_stack(model).modules() if isinstance(module, torch.nn.Conv1d)]
    channels = sum(convolution.in_channels for convolution in convolutions) if is_checkpointed else 0
    mixer_inputs = 2 * channels / model.get_input_embeddings().weight.shape[1]
    gathering = min(1, attending) if is_checkpointed else attending
    return Sharing(
        head_share=work.per_target / (work.per_target + work.per_token),
        key_memory=key_and_value * gathering / token if keeps_gathered_keys else 0.0,
        trunk_memory=1 + (2 * key_and_value * attending + mixer_inputs) / token,
    )


def _layer_configs(model: PreTrainedModel) -> list[PreTrainedConfig]:
    """Return each layer's config, or the one that all share."""
    text_config = model.config.get_text_config()
    return list(text_config.per_layer_config) if getattr(text_config, "is_heterogeneous", False) else [text_config]


def _active_weights(model: PreTrainedModel) -> tuple[float, float]:
    """Return how many weights of the layers' matrices a source's token goes through, and how many any other does."""
    encoder_modules = set(model.get_encoder().modules() if model.config.is_encoder_decoder else ())
    share = active_share(model)
    source_weights = 0.0
    other_weights = 0.0
    for layer in layer_stack(model):
        for name, weight in layer.named_parameters():
            if weight.ndim < 2:
                continue
            count = weight.numel() * (share if ".experts." in f".{name}" else 1)
            if layer in encoder_modules or "encoder_attn.k" in name or "encoder_attn.v" in name:
                source_weights += count
            else:
                other_weights += count
    return source_weights, other_weights


def _size(config: PreTrainedConfig, name: str) -> float:
    """Return a config's number, the mean where it lists one for each layer, or 0."""
    return float(np.mean(getattr(config, name, None) or 0))


def active_share(model: PreTrainedModel) -> float:
    """Return the share of the experts that a token goes through."""
    shares = []
    for config in _layer_configs(model):
        experts = _size(config, "num_experts") or _size(config, "num_local_experts") or 1
        shares.append(min(1, (_size(config, "num_experts_per_tok") or experts) / experts))
    return float(np.mean(shares))


def matrix_rate(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """Return the best FLOP/s of `torch.mm` on square matrices, which grow for as long as there is time."""
    size = 128
    max_size = 2048 if device.type == "cpu" else 8192
    deadline = time.perf_counter() + seconds
    best = 0.0
    while True:
        matrix = torch.randn(size, size, device=device).to(dtype)
        product = matrix @ matrix
        product[0, 0].item()  # Waits for the device.
        start = time.perf_counter()
        for _ in range(_REPEATS):
            torch.mm(matrix, matrix, out=product)
        product[0, 0].item()
        elapsed = time.perf_counter() - start
        best = max(best, _REPEATS * 2 * size**3 / elapsed)
        time_left = deadline - time.perf_counter()
        if time_left < elapsed:
            return best
        if size < max_size and time_left > 10 * elapsed:
            size *= 2
