"""The arithmetic that training needs on real tokens, and the rate at which a device can do it."""

import time
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import torch

from padless.batching.micro_batch import MicroBatch
from padless.models.layers import layer_stack, weight_count


@dataclass(frozen=True)
class Work:
    """A weight takes 2 FLOPs forward and 2 for each gradient. Adapters, norms and recomputing are not counted."""

    source: float  # For a token of an encoder-decoder's source,
    token: float  # any other token,
    target: float  # a target,
    sights: list[float]  # and a token that another attends to, in each layer.
    windows: list[float]  # Of each layer.
    causal: bool

    @staticmethod
    def of(model: Any, *, causal: bool, frozen: bool) -> "Work":
        """From a stock model, which may be empty."""
        text, each = model.config.get_text_config(), 4 if frozen else 6
        layers = layer_stack(model)
        encoding = set(model.get_encoder().modules() if model.config.is_encoder_decoder else ())
        configs = list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]
        active = np.mean([_active_share(config) for config in configs])
        sides = [0.0, 0.0]
        for layer in layers:
            for name, weight in layer.named_parameters():
                of_source = layer in encoding or "encoder_attn.k" in name or "encoder_attn.v" in name
                sides[of_source] += weight.numel() * (weight.ndim > 1) * (active if ".experts." in f".{name}" else 1)
        sights, windows = [], []
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * len(layers)
        for kind, config in zip(kinds, cycle(configs)):
            width = _size(config, "head_dim") * _size(config, "num_attention_heads")
            sights.append(12 * (width or model.get_input_embeddings().weight.shape[1]))
            window = _size(config, "sliding_window") or np.inf
            windows.append({"sliding_attention": window, "full_attention": np.inf}.get(kind, 0))
        head = weight_count(model.get_output_embeddings())
        return Work(each * sides[True], each * sides[False], each * head, sights, windows, causal)

    def __call__(self, batch: MicroBatch) -> float:
        real = batch.num_sequences  # A filler comes after the sequences.
        lengths = batch.lengths[:real].astype(float)
        flops = self.token * lengths.sum() + self.target * len(batch.targets)
        if batch.source:  # Half of the layers are taken for each side's.
            sources = batch.source.lengths[:real].astype(float)
            seen = (sources**2 + lengths**2 / 2 + sources * lengths).sum() / 2
            return float(flops + self.source * sources.sum() + sum(self.sights) * seen)
        beyond = np.maximum(lengths - np.array(self.windows)[:, None], 0)
        seen = (lengths**2 - beyond**2).sum(1) / (2 if self.causal else 1)
        return float(flops + np.dot(self.sights, seen))


def _size(config: Any, name: str) -> float:
    """Return a config's number, the mean where it lists one for each layer, or 0."""
    return float(np.mean(getattr(config, name, None) or 0))


def _active_share(config: Any) -> float:
    """Return the share of the experts that a token goes through."""
    experts = _size(config, "num_experts") or _size(config, "num_local_experts") or 1
    return min(1, (_size(config, "num_experts_per_tok") or experts) / experts)


def matrix_rate(device: torch.device, dtype: torch.dtype, seconds: float) -> float:
    """FLOP/s of `torch.mm` on squares, which grow for as long as there is time, and are then repeated."""
    size, most = 128, 2048 if device.type == "cpu" else 8192
    deadline, rates = time.perf_counter() + seconds, list[float]()
    while True:
        left = torch.randn(size, size, device=device).to(dtype)
        (product := left @ left)[0, 0].item()
        began = time.perf_counter()
        for _ in range(4):
            torch.mm(left, left, out=product)
        product[0, 0].item()
        rates.append(8 * size**3 / (took := time.perf_counter() - began))
        if (left_over := deadline - time.perf_counter()) < took:
            return max(rates)
        size *= 2 if size < most and left_over > 10 * took else 1
