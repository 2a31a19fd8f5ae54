"""Find the fastest layout in which a model gives the loss and gradients of its pieces run alone."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from padless.attention.hook import ISOLATED, Unsupported
from padless.config.options import Precision
from padless.errors import UserError, first_line
from padless.models.source import not_causal
from padless.planning.micro import Layout
from padless.probing.measure import Errors, Measurement, alone, leaks, reads_ahead, together
from padless.probing.windows import narrowed_windows
from padless.tasks.causal import CausalNetwork
from padless.tasks.tapping import logit_rule

TOLERANCE = 1e-4
# Two roundings of one sum differ by chance, so in bf16 our error may be a few times the stock model's.
HALF_PRECISION_SLACK = 3.0
LENGTHS = (21, 19, 5)  # Two that share a padded group and cross a narrowed window, and one that does neither.


@dataclass(frozen=True)
class Verdict:
    path: Literal["packed", "padded"]
    loss_error: float  # Of that path in fp32, relative.
    gradient_error: float
    chunked_head: bool
    reason: str | None  # Why not packed.


@dataclass(frozen=True)
class Probed:
    network: CausalNetwork
    layout: Layout
    verdict: Verdict


class _Mismatch(Exception):
    pass


def probe(
    model: Any, name: str, precision: Precision, layout: Layout, max_length: int, *, require_packed: bool
) -> Probed:
    """Leaves `model` in evaluation mode, set to the attention that passed."""
    usual = model.eval().config.get_text_config()._attn_implementation
    vocabulary, generator = model.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    longest = min(max_length, layout.barrier or max_length)
    pieces = [torch.randint(vocabulary, (min(length, longest),), generator=generator) for length in LENGTHS]

    model.set_attn_implementation("eager")
    if reads_ahead(model, pieces[0]):
        raise not_causal(name, "its tokens see the tokens after them")
    network = CausalNetwork(model, logit_rule(model), "fp32").eval()
    with narrowed_windows(model, max_length):
        reference = alone(model, pieces, "fp32")
        if not math.isfinite(reference.loss):
            raise UserError(f"{name}: its loss is not finite before any training. Check its weights for NaN.")
        stock = alone(model, pieces, precision).against(reference) if precision != "fp32" else None
        reason = None
        padded = replace(layout, padded=True)
        for attention, tried in dict.fromkeys([(ISOLATED, layout), (usual, padded), ("eager", padded)]):
            model.set_attn_implementation(attention)
            try:
                errors = _check(network, pieces, tried, reference, precision, stock)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A model may reject the flat layout in any way.
                own = isinstance(error, Unsupported | _Mismatch)
                failure = str(error) if own else f"it raises {type(error).__name__}: {first_line(error)}"
                reason = reason or failure
                if require_packed:
                    raise UserError(f"{name}: cannot be packed: {reason}. Leave out --require-packed to pad.") from None
            else:
                path: Literal["packed", "padded"] = "padded" if tried.padded else "packed"
                return Probed(network, tried, Verdict(path, errors.loss, errors.gradient, bool(network.rule), reason))
    raise UserError(f"{name}: cannot be trained exactly, even padded: {failure}. Choose another model or --precision.")


def _check(
    network: CausalNetwork,
    pieces: list[Tensor],
    layout: Layout,
    reference: Measurement,
    precision: Precision,
    stock: Errors | None,
) -> Errors:
    """First in fp32, where rounding cannot hide a leak; then the kernels of the run's own precision."""
    network.precision = "fp32"
    if not layout.padded and leaks(network, pieces, layout):
        raise _Mismatch("one example would read the one before it")
    errors = together(network, pieces, layout).against(reference)
    if not (errors.loss <= TOLERANCE and errors.gradient <= TOLERANCE):
        raise _Mismatch(
            f"examples together differ from each alone (loss {errors.loss:.0e}, gradient {errors.gradient:.0e})"
        )
    network.precision = precision
    if stock is not None:
        half = together(network, pieces, layout).against(reference)
        # The stock loss's own error can be near zero by luck, so both are held to that of its gradient.
        if not all(error <= HALF_PRECISION_SLACK * stock.gradient + TOLERANCE for error in (half.loss, half.gradient)):
            raise _Mismatch(
                f"in {precision} its gradient is off by {half.gradient:.0e}, and alone by {stock.gradient:.0e}"
            )
    return errors
