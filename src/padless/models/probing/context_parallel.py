"""Whether ranks can each run a slice of a model's tokens: by its config before it is loaded, and then by a trial."""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from padless.errors import UserError
from padless.models.layers import uncompiled
from padless.models.probing.measure import together
from padless.models.probing.probe import LENGTHS, TOLERANCE, Probed
from padless.models.probing.rounding import full_fp32
from padless.models.source import ModelSource, rope_barrier
from padless.nn.attention.hook import Unsupported
from padless.nn.context_parallel import ALONE, ContextGroup

_RECURRENT_WORDS = ("linear_attention", "mamba", "conv", "recurrent", "hybrid")  # In the names of layer types.


def check_can_split(source: ModelSource, size: int, max_length: int | None = None) -> None:
    """Refuse a model whose config shows that its micro-batches cannot be split over `size` ranks."""
    if size == 1:
        return
    name = source.options.name
    if source.config.is_encoder_decoder:
        raise _refusal(name, "it is an encoder-decoder")
    config = source.config.get_text_config()
    for layer_type in getattr(config, "layer_types", None) or ():
        if any(word in layer_type for word in _RECURRENT_WORDS):
            raise _refusal(name, f"its {layer_type} layers read other tokens than their own, outside attention")

    layer_configs = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    heads = math.gcd(*np.hstack([getattr(each, "num_attention_heads", None) or 0 for each in layer_configs]).tolist())
    if heads % size:
        sizes = " or ".join(str(number) for number in range(1, heads + 1) if heads % number == 0)
        raise UserError(
            f"--context-parallel is {size}, which does not divide the {heads} attention heads of {name}. Give {sizes}."
        )
    barrier = rope_barrier(source.config)
    if barrier and max_length and max_length > barrier:
        raise UserError(
            f"{name}: changes all positions once a sequence has over {barrier} tokens, which a rank cannot tell from "
            f"its slice. Give --max-length {barrier}, or leave out --context-parallel."
        )


def check_tokens_mix_only_in_attention(probed: Probed, name: str, max_length: int) -> None:
    """Refuse a model whose result depends on which tokens lie side by side in its other layers."""
    if probed.layout.padded:
        raise _refusal(name, f"it is padded, as {probed.result.reason}")
    packed = probed.packed
    lengths = np.minimum(LENGTHS, max_length)
    sequences = packed.kind.random_batch(packed.model, lengths, np.random.default_rng(0))
    layout = replace(probed.layout, few_sizes=False)
    precision = packed.precision
    packed.precision = "fp32"
    with uncompiled(packed.eval()), full_fp32(packed.model.device):
        expected = together(packed, sequences, layout)
        packed.context = _Reversed()
        try:
            errors = together(packed, sequences, layout).against(expected)
        except Unsupported as error:
            raise _refusal(name, str(error)) from None
    packed.context = ALONE
    packed.precision = precision
    if not (errors.loss <= TOLERANCE and errors.gradient <= TOLERANCE):
        raise _refusal(name, "its layers read other tokens than their own, outside attention")


def _refusal(name: str, reason: str) -> UserError:
    return UserError(
        f"{name}: cannot split its sequences over ranks: {reason}. Leave out --context-parallel; "
        "--activation-checkpointing also saves memory."
    )


class _Reversed(ContextGroup):
    """A group of one, whose tokens are in reverse order everywhere but in attention."""

    @property
    def spreads_tokens(self) -> bool:
        return True

    def own_tokens(self, values: Tensor) -> Tensor:
        return values.flip(0)

    def to_heads(self, query: Tensor, key: Tensor, value: Tensor, tokens: int) -> tuple[Tensor, ...]:
        return query.flip(0), key.flip(0), value.flip(0)

    def to_tokens(self, output: Tensor) -> Tensor:
        return output.flip(0)

    def select(self, rows: Tensor, indices: Tensor, earlier: object = ()) -> Tensor:
        return rows.flip(0).index_select(0, indices)
