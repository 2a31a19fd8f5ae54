"""Find the fastest layout in which a model gives the loss and gradients of its sequences run alone."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from padless.batching.assignment import BatchLayout
from padless.config.options import Precision
from padless.errors import UserError, cause
from padless.models.head_hooks import logit_rule
from padless.models.layers import compile_layers
from padless.models.packed import PackedModel
from padless.models.probing.measure import Errors, Measurement, alone, balance_loss, leaks, reads_ahead, together
from padless.models.probing.own_loss import check_own_loss, hf_balance_loss
from padless.models.probing.rounding import full_fp32, rounding_settings
from padless.models.probing.windows import keeps_top_keys, narrowed_windows
from padless.models.source import unsuited
from padless.models.weights import is_out_of_memory
from padless.nn.attention.hook import Unsupported
from padless.planning.host_batch import HostBatch
from padless.tasks.registry import NETWORKS

TOLERANCE = 1e-4
# Two roundings of one sum differ by chance, so in bf16 our error may be a few times the stock model's.
HALF_PRECISION_SLACK = 3.0
LENGTHS = (21, 19, 5)  # Two that share a padded group and cross a narrowed window, and one that does neither.


@dataclass(frozen=True)
class ProbeResult:
    path: Literal["packed", "padded"]
    loss_error: float  # Of that path in fp32, relative.
    gradient_error: float
    chunked_head: bool
    reason: str | None  # Why not packed.
    compile_failure: str | None = None


@dataclass(frozen=True)
class Probed:
    network: PackedModel
    layout: BatchLayout
    verdict: ProbeResult
    compiled: bool = False


class _Mismatch(Exception):
    pass


@dataclass(frozen=True)
class _Reference:
    """What the stock model gives with eager attention, one sequence at a time."""

    sequences: HostBatch
    measurement: Measurement  # In fp32.
    limit: float  # On the relative errors in the run's own precision.
    balance_loss: float | None  # Of the first sequence.


def probe(
    model: Any,
    name: str,
    precision: Precision,
    layout: BatchLayout,
    max_length: int,
    *,
    task: str = "causal",
    require_packed: bool = False,
    compile: bool = False,
    balance: float | None = None,
) -> Probed:
    """Leaves `model` set to the attention that passed, and compiled if that was asked for and passed too.

    `balance` is the coefficient of a balance loss, in place of the config's.
    """
    usual = model.eval().config.get_text_config()._attn_implementation
    with blaming_the_model(name):
        model.set_attn_implementation("eager")
        network = NETWORKS[task](model, logit_rule(model), "fp32").eval()
    if balance is not None:
        network.balance = balance
    lengths = np.minimum(LENGTHS, min(max_length, layout.barrier or max_length))
    padded = replace(layout, padded=True)
    one_by_one = replace(padded, one_by_one=True)
    candidates = [(network.attention or usual, layout)]
    if not keeps_top_keys(model, max_length):
        candidates += [(usual, padded), ("eager", padded)]
    candidates += [(usual, one_by_one), ("eager", one_by_one)]
    failures: list[str] = []
    with narrowed_windows(model, max_length):
        with blaming_the_model(name):
            reference = _reference(network, name, network.sample(lengths, np.random.default_rng(0)), precision)
        for attention, tried in dict.fromkeys(candidates):
            with _noting(failures):
                model.set_attn_implementation(attention)
                errors = _check(network, tried, reference, precision)
                break
            if require_packed:
                raise UserError(f"{name}: cannot be packed: {failures[0]}. Leave out --require-packed to pad.")
        else:
            raise UserError(f"{name}: cannot be trained exactly, even unpacked: {failures[-1]}. Choose another model.")
    sequences, limit = reference.sequences, reference.limit
    del reference

    failure = _compile(network, sequences, tried, limit) if compile else None
    path: Literal["packed", "padded"] = "padded" if tried.padded else "packed"
    reason = failures[0] if failures else None
    if tried.one_by_one:
        reason = f"{reason}; and padding changes its result, so each example runs alone"
    verdict = ProbeResult(path, errors.loss, errors.gradient, bool(network.rule), reason, failure)
    return Probed(network, tried, verdict, compiled=compile and not failure)


def _reference(network: PackedModel, name: str, sequences: HostBatch, precision: Precision) -> _Reference:
    """Measure the stock model, and refuse one that no layout could train as it asks to be trained."""
    model = network.model
    ids = torch.from_numpy(sequences[:1].ids).to(model.device)
    with full_fp32(model.device):
        if not network.reads_ahead and reads_ahead(model, ids):
            raise unsuited(name, network.task, "its tokens see the tokens after them")
        measurement = alone(network, sequences, "fp32")
        if not math.isfinite(measurement.loss):
            raise UserError(f"{name}: its loss is not finite before any training. Check its weights for NaN.")
        check_own_loss(model, name, ids[None])
        balance = hf_balance_loss(model, name, ids[None]) if network.balance else None
    limit = TOLERANCE
    if precision != "fp32" or rounding_settings(model.device):
        # The stock loss's own error can be near zero by luck, so both errors are held to that of its gradient.
        limit += HALF_PRECISION_SLACK * alone(network, sequences, precision).against(measurement).gradient
        if not math.isfinite(limit):
            raise UserError(f"{name}: overflows in {precision} before any training. Try --precision bf16 or fp32.")
    return _Reference(sequences, measurement, limit, balance)


def _check(network: PackedModel, layout: BatchLayout, reference: _Reference, precision: Precision) -> Errors:
    """First in fp32, where rounding cannot hide a fault; then the kernels of the run's own precision."""
    sequences, expected = reference.sequences, reference.measurement
    network.precision = "fp32"
    attention = network.model.config.get_text_config()._attn_implementation
    if not layout.padded and network.attention not in (None, attention):
        raise _Mismatch("its attention cannot be replaced")
    with full_fp32(network.model.device):
        if not layout.padded and leaks(network, sequences, layout):
            raise _Mismatch("one example would read another")
        errors = _within(TOLERANCE, together(network, sequences, layout).against(expected), "from each example alone")
        if reference.balance_loss is not None:
            found = balance_loss(network, sequences[:1], layout)
            if not math.isclose(found, reference.balance_loss, rel_tol=TOLERANCE):
                raise _Mismatch("its balance loss differs from that of the example alone")
    network.precision = precision
    if precision != "fp32":
        _within(reference.limit, together(network, sequences, layout).against(expected), f"too much in {precision}")
    return errors


def _compile(network: PackedModel, sequences: HostBatch, layout: BatchLayout, limit: float) -> str | None:
    """Compile the layers and hold them to the eager ones. On any failure, undo that and return its cause."""
    eager = together(network, sequences, layout)
    # Where training mode draws nothing, what is compiled here is the very code that trains.
    network.train(together(network.train(), sequences, layout).loss == eager.loss)
    undo = compile_layers(network.model)
    failures: list[str] = []
    with _noting(failures):
        _within(limit, together(network, sequences, layout).against(eager), "from the eager one")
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


@contextmanager
def blaming_the_model(name: str) -> Iterator[None]:
    """Turn a failure of the stock model itself into a refusal."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, UserError):
            raise
        raise UserError(
            f"{name}: the stock model fails on a short example of random tokens ({type(error).__name__}: "
            f"{cause(error)}). Check its config, or choose another model."
        ) from None
