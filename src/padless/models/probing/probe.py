"""Find the fastest layout in which a model gives the loss and gradients of its sequences run alone."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from transformers import PreTrainedModel

from padless.batching.assignment import BatchLayout
from padless.config.options import Precision
from padless.errors import UserError, cause
from padless.models.balance import may_balance
from padless.models.head_hooks import logit_rule
from padless.models.kinds.base import ModelKind
from padless.models.layers import attention_implementation, compile_layers
from padless.models.packed import PackedModel
from padless.models.patches import BY_GROUP, BY_LENGTH, PATCHES, Patch, Undo, apply_patches
from padless.models.probing.measure import Errors, Measurement, alone, balance_loss, leaks, reads_ahead, together
from padless.models.probing.own_loss import check_own_loss, hf_balance_loss
from padless.models.probing.rounding import full_fp32, rounding_settings
from padless.models.probing.sharing import as_tree, with_common_prefixes
from padless.models.probing.windows import keeps_top_keys, narrowed_windows, shares_capacity
from padless.models.weights import is_out_of_memory
from padless.nn.attention.hook import Unsupported
from padless.planning.host_batch import HostBatch

TOLERANCE = 1e-4
# Two roundings of one sum differ by chance, so in bf16 the error may be a few times the unpatched model's.
HALF_PRECISION_SLACK = 3.0
LENGTHS = (21, 19, 5)  # Two that share a padded group and cross a narrowed window, and one that does neither.


@dataclass(frozen=True)
class ProbeResult:
    path: Literal["packed", "padded"]
    loss_error: float  # Of that path in fp32, relative.
    gradient_error: float
    chunked_head: bool | None  # None for a classifier, which has no vocabulary head.
    reason: str | None  # Why not packed.
    compile_failure: str | None = None
    shares_prefixes: bool = False
    sharing_failure: str | None = None  # Why a packed model does not, though that was asked.
    teacher: "ProbeResult | None" = None

    def to_json(self) -> dict[str, Any]:
        """Return it as run.json and `verify --json` have it."""
        return {
            "path": self.path,
            "loss_error": self.loss_error,
            "gradient_error": self.gradient_error,
            "chunked_head": self.chunked_head,
            "reason": self.reason,
            "compile_failure": self.compile_failure,
            "shares_prefixes": self.shares_prefixes,
            "sharing_failure": self.sharing_failure,
            **({"teacher": self.teacher.to_json()} if self.teacher else {}),
        }


@dataclass(frozen=True)
class Setup:
    """What is done to a model for a layout."""

    attention: str  # The implementation, before any patch.
    patches: tuple[Patch, ...] = ()

    def apply(self, model: PreTrainedModel) -> Undo:
        """Give the model the attention and the patches. Return what undoes the patches."""
        model.set_attn_implementation(self.attention)
        return apply_patches(model, self.patches)


@dataclass(frozen=True)
class Probed:
    packed: PackedModel
    layout: BatchLayout
    setup: Setup
    result: ProbeResult
    compiled: bool = False


_Measure = Callable[[PackedModel, HostBatch, BatchLayout], Measurement]


class _Mismatch(Exception):
    pass


@dataclass(frozen=True)
class _Reference:
    """What the unpatched model gives with eager attention, one sequence at a time."""

    sequences: HostBatch
    measurement: Measurement  # In fp32.
    limit: float  # On the relative errors in the run's own precision.
    balance_loss: float | None  # Of the first sequence.


def probe(
    model: PreTrainedModel,
    kind: ModelKind,
    name: str,
    precision: Precision,
    layout: BatchLayout,
    max_length: int,
    *,
    require_packed: bool = False,
    compile: bool = False,
    balance: float | None = None,
) -> Probed:
    """Try the layouts from the fastest on. The model is left set up for the one that passed, and compiled if asked.

    `balance` is the coefficient of a balance loss, in place of the config's. The layout keeps its `sharing` only if the
    model passes with that too.
    """
    usual_attention = attention_implementation(model.eval())
    with blaming_the_model(name):
        model.set_attn_implementation("eager")
        rule = logit_rule(model) if kind.has_vocabulary_head else None
        packed = PackedModel(model, kind.measured_on(model), rule, balance=balance).eval()
    lengths = np.minimum(LENGTHS, min(max_length, layout.barrier or max_length))
    sharing = layout.sharing if kind.is_causal else None
    candidates = _candidates(model, usual_attention, replace(layout, sharing=None), max_length)
    if require_packed:
        candidates = [(setup, candidate) for setup, candidate in candidates if not candidate.padded]
    failures = ["it shares its micro-batches with a model that is padded"] if layout.padded else []
    with narrowed_windows(model, max_length):
        with blaming_the_model(name):
            sequences = kind.random_batch(model, lengths, np.random.default_rng(0))
            if kind.is_causal:
                sequences = with_common_prefixes(sequences)
            reference = _reference(packed, name, sequences, precision)
        for setup, candidate in candidates:
            with _noting_failure(failures), ExitStack() as on_failure:
                on_failure.callback(setup.apply(model))
                errors = _check(packed, candidate, reference, precision)
                on_failure.pop_all()
                break
        else:
            if require_packed:
                raise UserError(f"{name}: cannot be packed: {failures[0]}. Leave out --require-packed to pad.")
            raise UserError(f"{name}: cannot be trained exactly, even unpacked: {failures[-1]}. Choose another model.")
        sharing_failure = None
        if sharing and not candidate.padded:
            if setup.patches == PATCHES:
                sharing_failure = _check_sharing(packed, candidate, reference, precision)
            else:
                sharing_failure = f"its attention would lack whole sequences (with packed attention, {failures[0]})"
            candidate = replace(candidate, sharing=None if sharing_failure else sharing)
        if reference.balance_loss is not None and not packed.balance:
            with _noting_failure([]):  # The load is only reported, so a run can do without it.
                packed.counts_load = _has_own_balance_loss(packed, replace(candidate, sharing=None), reference)
    limit = reference.limit
    del reference  # It holds a gradient for every weight.

    compile_failure = _compile(packed, sequences, candidate, limit) if compile else None
    reason = failures[0] if candidate.padded else None
    if candidate.one_by_one:
        reason = f"{reason}; and padding changes its result, so each example runs alone"
    result = ProbeResult(
        path="padded" if candidate.padded else "packed",
        loss_error=errors.loss,
        gradient_error=errors.gradient,
        chunked_head=packed.rule is not None if kind.has_vocabulary_head else None,
        reason=reason,
        compile_failure=compile_failure,
        shares_prefixes=candidate.sharing is not None,
        sharing_failure=sharing_failure,
    )
    return Probed(packed, candidate, setup, result, compiled=compile and not compile_failure)


def _candidates(
    model: PreTrainedModel, usual_attention: str, packed: BatchLayout, max_length: int
) -> list[tuple[Setup, BatchLayout]]:
    """Return each setup and layout to try, the fastest first."""
    padded = replace(packed, padded=True)
    attentions = (usual_attention, "eager")
    candidates = [(Setup(usual_attention, PATCHES), packed)]
    if not keeps_top_keys(model, max_length) and not shares_capacity(model):
        candidates += [(Setup(attention, BY_GROUP), packed) for attention in attentions]
        candidates += [(Setup(attention), padded) for attention in attentions]
    candidates += [(Setup(attention, BY_LENGTH), packed) for attention in attentions]
    candidates += [(Setup(attention), replace(padded, one_by_one=True)) for attention in attentions]
    return [(setup, layout) for setup, layout in dict.fromkeys(candidates) if not (setup.patches and layout.padded)]


def _reference(packed: PackedModel, name: str, sequences: HostBatch, precision: Precision) -> _Reference:
    """Measure the unpatched model, and refuse one that no layout could train as it asks to be trained."""
    model = packed.model
    ids = torch.from_numpy(sequences[:1].ids).to(model.device)
    with full_fp32(model.device):
        has_vocabulary_head = packed.kind.has_vocabulary_head
        if packed.kind.is_causal and reads_ahead(model if has_vocabulary_head else model.base_model, ids):
            raise packed.kind.mismatch(name, "its tokens see the tokens after them")
        measurement = alone(packed, sequences, "fp32")
        if not math.isfinite(measurement.loss):
            raise UserError(f"{name}: its loss is not finite before any training. Check its weights for NaN.")
        if has_vocabulary_head:
            check_own_loss(model, name, ids[None])
        balance = None
        if packed.balance or may_balance(model):
            with nullcontext() if packed.balance else _noting_failure([]):
                balance = hf_balance_loss(model, name, ids[None])
    limit = TOLERANCE
    if precision != "fp32" or rounding_settings(model.device):
        # The reference loss's error can be near zero by luck, so both errors are held to that of its gradient.
        limit += HALF_PRECISION_SLACK * alone(packed, sequences, precision).against(measurement).gradient
        if not math.isfinite(limit):
            raise UserError(f"{name}: overflows in {precision} before any training. Try --precision bf16 or fp32.")
    return _Reference(sequences, measurement, limit, balance)


def _check(packed: PackedModel, layout: BatchLayout, reference: _Reference, precision: Precision) -> Errors:
    """Return the errors of a layout that passes."""
    sequences = reference.sequences
    packed.precision = "fp32"
    with full_fp32(packed.model.device):
        if not layout.padded and leaks(packed, sequences, layout):
            raise _Mismatch("one example would read another")
    errors = _compare(together, packed, layout, reference, precision)
    if packed.balance and reference.balance_loss is not None and not _has_own_balance_loss(packed, layout, reference):
        raise _Mismatch("its balance loss, which --balance-loss 0 leaves out, differs from padless's")
    return errors


def _has_own_balance_loss(packed: PackedModel, layout: BatchLayout, reference: _Reference) -> bool:
    """Return whether its routers are read rightly, which shows in that they give the model's own balance loss."""
    balancing = PackedModel(packed.model, packed.kind, packed.rule, balance=1.0).eval()
    with full_fp32(packed.model.device):
        found = balance_loss(balancing, reference.sequences[:1], layout)
    return reference.balance_loss is not None and math.isclose(found, reference.balance_loss, rel_tol=TOLERANCE)


def _check_sharing(packed: PackedModel, layout: BatchLayout, reference: _Reference, precision: Precision) -> str | None:
    """Return why the packed model cannot share prefixes, or None if it can."""
    failures: list[str] = []
    with _noting_failure(failures):
        _compare(as_tree, packed, layout, reference, precision)
    packed.precision = precision
    return failures[0] if failures else None


def _compare(
    measure: _Measure, packed: PackedModel, layout: BatchLayout, reference: _Reference, precision: Precision
) -> Errors:
    """Return the errors in fp32, where rounding hides no fault. The kernels of the run's precision are checked too."""
    packed.precision = "fp32"
    with full_fp32(packed.model.device):
        errors = measure(packed, reference.sequences, layout).against(reference.measurement)
    _require_within(TOLERANCE, errors, "from each example alone")
    packed.precision = precision
    if precision != "fp32":
        rounded_errors = measure(packed, reference.sequences, layout).against(reference.measurement)
        _require_within(reference.limit, rounded_errors, f"too much in {precision}")
    return errors


def _compile(packed: PackedModel, sequences: HostBatch, layout: BatchLayout, limit: float) -> str | None:
    """Compile the layers and hold them to the eager ones. On any failure, undo that and return its cause."""
    eager = together(packed, sequences, layout)
    # Where training mode draws nothing, what is compiled here is the very code that trains.
    is_deterministic = together(packed.train(), sequences, layout).loss == eager.loss
    packed.train(is_deterministic)
    undo = compile_layers(packed.model)
    packed.compiles_head = True
    failures: list[str] = []
    with _noting_failure(failures):
        for measure in (together, as_tree) if layout.sharing else (together,):
            _require_within(limit, measure(packed, sequences, layout).against(eager), "from the eager one")
        if not is_deterministic:  # Nothing can be compared, but that code too must compile.
            together(packed.train(), sequences, layout)
            packed.eval()
        return None
    undo()
    packed.compiles_head = False
    packed.eval()
    return failures[0]


def _require_within(limit: float, errors: Errors, how: str) -> None:
    if not (errors.loss <= limit and errors.gradient <= limit):
        raise _Mismatch(f"its result differs {how} (loss {errors.loss:.0e}, gradient {errors.gradient:.0e})")


@contextmanager
def _noting_failure(failures: list[str]) -> Iterator[None]:
    """Swallow an error, and append its cause. A model, or a compiler, may reject what is tried in any way."""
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
    """Turn a failure of the unpatched model into a refusal."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, UserError):
            raise
        raise UserError(
            f"{name}: the model itself fails on a short example of random tokens ({type(error).__name__}: "
            f"{cause(error)}). Check its config, or choose another model."
        ) from None
