"""Find the fastest layout in which a model gives the loss and gradients of its pieces run alone."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from padless.attention.hook import Unsupported
from padless.config.options import Precision
from padless.errors import UserError, cause
from padless.models.layers import compile_layers
from padless.models.source import unsuited
from padless.models.weights import is_out_of_memory
from padless.planning.micro import Layout
from padless.planning.reading import Tokens
from padless.probing.measure import Errors, Measurement, alone, leaks, reads_ahead, together
from padless.probing.rounding import full_fp32, rounding_settings
from padless.probing.windows import narrowed_windows
from padless.tasks.kinds import NETWORKS
from padless.tasks.network import Network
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
    compile_failure: str | None = None


@dataclass(frozen=True)
class Probed:
    network: Network
    layout: Layout
    verdict: Verdict
    compiled: bool = False


class _Mismatch(Exception):
    pass


def probe(
    model: Any,
    name: str,
    precision: Precision,
    layout: Layout,
    max_length: int,
    *,
    task: str = "causal",
    require_packed: bool = False,
    compile: bool = False,
) -> Probed:
    """Leaves `model` set to the attention that passed, and compiled if that was asked for and passed too."""
    usual = model.eval().config.get_text_config()._attn_implementation
    model.set_attn_implementation("eager")
    network = NETWORKS[task](model, logit_rule(model), "fp32").eval()
    pieces = network.sample(
        np.minimum(LENGTHS, min(max_length, layout.barrier or max_length)), np.random.default_rng(0)
    )
    with full_fp32(model.device):
        if not network.reads_ahead and reads_ahead(model, torch.from_numpy(pieces[:1].ids)):
            raise unsuited(name, task, "its tokens see the tokens after them")
    failures: list[str] = []
    with narrowed_windows(model, max_length):
        with full_fp32(model.device):
            reference = alone(network, pieces, "fp32")
        if not math.isfinite(reference.loss):
            raise UserError(f"{name}: its loss is not finite before any training. Check its weights for NaN.")
        limit = TOLERANCE
        if precision != "fp32" or rounding_settings(model.device):
            # The stock loss's own error can be near zero by luck, so both errors are held to that of its gradient.
            limit += HALF_PRECISION_SLACK * alone(network, pieces, precision).against(reference).gradient
            if not math.isfinite(limit):
                raise UserError(f"{name}: overflows in {precision} before any training. Try --precision bf16 or fp32.")
        padded = replace(layout, padded=True)
        for attention, tried in dict.fromkeys(
            [(network.attention or usual, layout), (usual, padded), ("eager", padded)]
        ):
            model.set_attn_implementation(attention)
            with _noting(failures):
                errors = _check(network, pieces, tried, reference, precision, limit)
                break
            if require_packed:
                raise UserError(f"{name}: cannot be packed: {failures[0]}. Leave out --require-packed to pad.")
        else:
            raise UserError(f"{name}: cannot be trained exactly, even padded: {failures[-1]}. Choose another model.")
    del reference

    failure = _compile(network, pieces, tried, limit) if compile else None
    path: Literal["packed", "padded"] = "padded" if tried.padded else "packed"
    verdict = Verdict(path, errors.loss, errors.gradient, bool(network.rule), next(iter(failures), None), failure)
    return Probed(network, tried, verdict, compiled=compile and not failure)


def _check(
    network: Network,
    pieces: Tokens,
    layout: Layout,
    reference: Measurement,
    precision: Precision,
    limit: float,
) -> Errors:
    """First in fp32, where rounding cannot hide a fault; then the kernels of the run's own precision."""
    network.precision = "fp32"
    if not layout.padded and network.attention not in (
        None,
        network.model.config.get_text_config()._attn_implementation,
    ):
        raise _Mismatch("its attention cannot be replaced")
    with full_fp32(network.model.device):
        if not layout.padded and leaks(network, pieces, layout):
            raise _Mismatch("one example would read another")
        errors = _within(TOLERANCE, together(network, pieces, layout).against(reference), "from each example alone")
    network.precision = precision
    if precision != "fp32":
        _within(limit, together(network, pieces, layout).against(reference), f"too much in {precision}")
    return errors


def _compile(network: Network, pieces: Tokens, layout: Layout, limit: float) -> str | None:
    """Compile the layers and hold them to the eager ones. On any failure, undo that and return its cause."""
    eager = together(network, pieces, layout)
    # Where training mode draws nothing, what is compiled here is the very code that trains.
    network.train(together(network.train(), pieces, layout).loss == eager.loss)
    undo = compile_layers(network.model)
    failures: list[str] = []
    with _noting(failures):
        _within(limit, together(network, pieces, layout).against(eager), "from the eager one")
        return None
    undo()
    return failures[0]


def _within(limit: float, errors: Errors, how: str) -> Errors:
    if not (errors.loss <= limit and errors.gradient <= limit):
        raise _Mismatch(f"its result differs {how} (loss {errors.loss:.0e}, gradient {errors.gradient:.0e})")
    return errors


@contextmanager
def _noting(failures: list[str]) -> Iterator[None]:
    """A model, or a compiler, may reject what is tried in any way."""
    try:
        yield
    except (Unsupported, _Mismatch) as error:
        failures.append(str(error))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        failures.append(f"it raises {type(error).__name__}: {cause(error)}")
