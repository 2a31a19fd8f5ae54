"""The memory that training takes on each device, worked out from a model that has no weights."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.config.options import CheckpointingMode, Precision
from padless.models.devices import DTYPES
from padless.models.flops import active_share
from padless.models.frozen import full_shapes
from padless.models.heads import output_layer
from padless.models.layers import layer_stack, narrow_matrices
from padless.nn.head import CHUNK_LOGITS, LEAST_CHUNK

HEADROOM = 0.85  # Of a GPU's memory. The rest is lost between blocks of changing sizes.
_FP32 = 4  # Bytes.


@dataclass(frozen=True)
class Layout:
    """The settings that trade speed for memory, and change no result beyond rounding."""

    shards: int = 1
    checkpointing: CheckpointingMode | None = None


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device, at the peak of a step."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    working: int  # What the peak adds: weights that are gathered or cast, gradients on their way, the head's logits.

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.working


@dataclass(frozen=True)
class _Size:
    """Of some weights."""

    bytes: int
    trained: int  # How many of the values are.

    @staticmethod
    def of(weights: Iterable[Tensor]) -> "_Size":
        distinct = set(weights)
        trained = sum(weight.numel() for weight in distinct if weight.requires_grad)
        return _Size(sum(weight.nbytes for weight in distinct), trained)


@dataclass(frozen=True)
class _Layer:
    size: _Size  # Of what FSDP gathers for it.
    cast_values: float  # The values of its matrices that autocast copies.
    inputs: float  # Values for each token: into all of its matrices, out of them, and into the widest.
    outputs: float
    widest: float
    kept: float  # Those of the outputs that selective checkpointing keeps: all but stacked experts'.


class Footprint:
    """What the memory of a run depends on, but for its layout and the size of a micro-batch.

    `empty` is the model on the meta device, with any adapter. The optimizer keeps `state_bytes` for all of it.
    """

    def __init__(
        self, empty: PreTrainedModel, precision: Precision, state_bytes: int, teacher: "Footprint | None" = None
    ) -> None:
        self._teacher = teacher
        self._state_bytes = state_bytes
        self._value_bytes = DTYPES[precision].itemsize
        self._is_half = precision != "fp32"
        narrow = narrow_matrices(empty) if self._is_half else set()
        self._is_narrowed = bool(narrow)
        in_units: set[Tensor] = set()
        experts_share = active_share(empty)
        self._layers = []
        for layer in layer_stack(empty):
            unit = {weight for weight in layer.parameters() if weight in narrow or not narrow}
            in_units |= unit
            self._layers.append(_measure_layer(layer, _Size.of(unit), experts_share))
        self._all = _Size.of(empty.parameters())
        self._rest = _Size.of(set(empty.parameters()) - in_units)
        head = output_layer(empty).weight
        self._vocab_size, self._hidden_size = head.shape
        self._trains_head = head.requires_grad
        self._is_tied = head is empty.get_input_embeddings().weight
        self._stacks = 2 if empty.config.is_encoder_decoder else 1  # A token goes through one of them.

    def estimate(self, layout: Layout, tokens: int) -> Estimate:
        """Return the peak of a step of several micro-batches, of each of which a device has this many tokens."""
        # The peak is at one of three moments: in the head, in the last layer's backward pass, or after the first's.
        # A teacher's pass, which comes before them, is a fourth.
        kept = tokens * self._kept_bytes(layout.checkpointing)
        casts = self._cast_bytes(layout)
        head_gradient = _FP32 * self._vocab_size * self._hidden_size if self._trains_head else 0
        activations = kept + tokens * self._backward_bytes(layout)
        teacher = self._teacher
        in_head = self._head_bytes(tokens) + (teacher._teaching_bytes(tokens) if teacher else 0)
        peak = max(
            teacher._forward_bytes(layout, tokens) if teacher else 0,
            kept + casts + head_gradient + in_head,
            activations + casts + self._exchange_bytes(layout, head_gradient),
            self._closing_bytes(layout, head_gradient),
        )
        working = peak - activations
        models = [self, teacher] if teacher else [self]
        if layout.shards > 1:
            working += sum(model._rest.bytes for model in models)
        gradients = _FP32 * self._all.trained / layout.shards
        return Estimate(
            weights=sum(model._all.bytes for model in models) // layout.shards,
            gradients=int(gradients),
            optimizer=self._state_bytes // layout.shards,
            activations=int(activations),
            working=int(working),
        )

    def _forward_bytes(self, layout: Layout, tokens: int) -> float:
        """Return the peak of a pass without gradients: one layer's values, and any gathered weights of two."""
        gathered_layers = 2 if layout.shards > 1 else 0
        sizes = (tokens * self._saved_bytes(layer) + gathered_layers * layer.size.bytes for layer in self._layers)
        return max(sizes, default=0)

    def _teaching_bytes(self, tokens: int) -> float:
        """Return what a teacher adds in its student's head: its last states, and what the divergence works in."""
        return _FP32 * self._hidden_size * tokens + self._head_bytes(tokens)

    def _saved_bytes(self, layer: _Layer) -> float:
        """Return what autograd keeps of a layer for each token, if nothing is recomputed.

        That is about what enters and leaves each matrix, and the activation function's output. Under autocast the
        norms keep their values in fp32 as well.
        """
        for_norms = 3 * _FP32 * self._hidden_size if self._is_half else 0
        return self._value_bytes * (layer.inputs + layer.outputs + layer.widest) + for_norms

    def _kept_bytes(self, checkpointing: CheckpointingMode | None) -> float:
        """Return what each token holds between the forward and the backward pass."""
        state = _FP32 * self._hidden_size
        if checkpointing is None:
            in_layers = sum(map(self._saved_bytes, self._layers))
        elif checkpointing == "selective":
            in_layers = sum(state + self._value_bytes * layer.kept for layer in self._layers)
        else:
            in_layers = state * len(self._layers)
        return in_layers / self._stacks + 4 * state  # The last norm, and what enters the head.

    def _backward_bytes(self, layout: Layout) -> float:
        """Return what a layer's backward pass adds for each token: its gradients, and anything that it recomputes."""
        largest = 0.0
        for layer in self._layers:
            recomputed = self._saved_bytes(layer) if layout.checkpointing else 0
            if layout.checkpointing == "selective":
                recomputed -= self._value_bytes * layer.kept
            largest = max(largest, recomputed + 2 * self._value_bytes * layer.widest)
        return largest

    def _cast_bytes(self, layout: Layout) -> float:
        """Return the half-precision copies of the layers' matrices, which autograd keeps."""
        if not self._is_half or (self._is_narrowed and layout.shards > 1):
            return 0
        values = [layer.cast_values for layer in self._layers]
        return self._value_bytes * (max(values, default=0) if layout.checkpointing else sum(values))

    def _head_bytes(self, tokens: int) -> float:
        """Return what the chunked head works in: a chunk's logits and, in half precision, copies of its weight."""
        logits = min(tokens, max(LEAST_CHUNK, CHUNK_LOGITS // self._vocab_size)) * self._vocab_size
        copies = (2 if self._trains_head else 1) if self._is_half else 0
        return (self._value_bytes + _FP32) * logits + copies * self._value_bytes * self._vocab_size * self._hidden_size

    def _exchange_bytes(self, layout: Layout, head_gradient: int) -> float:
        """Return the weights and gradients that exist beside the model's own during a layer's backward pass."""
        if layout.shards == 1:
            return head_gradient if self._is_tied else 0  # A tied head's waits for the embedding's.
        share = self._value_bytes / _FP32 if self._is_narrowed else 1
        # This layer and the next, gathered; this layer's gradients; and the last one's, which are being reduced.
        sizes = (2 * share * layer.size.bytes + (share + 1) * _FP32 * layer.size.trained for layer in self._layers)
        return head_gradient + max(sizes, default=0)

    def _closing_bytes(self, layout: Layout, head_gradient: int) -> float:
        """Return the same for the end of the backward pass, when the embedding gets its gradient."""
        of_tables = head_gradient * (2 if self._is_tied else 1)
        if layout.shards == 1:
            return of_tables
        return max(of_tables, 2 * _FP32 * self._rest.trained)  # Whole, and copied to be reduced.


def _measure_layer(layer: nn.Module, size: _Size, experts_share: float) -> _Layer:
    """A token goes through `experts_share` of any experts. An adapter keeps what the matrix beside it would."""
    inputs = 0.0
    outputs = 0.0
    widest = 0.0
    kept = 0.0
    cast_values = 0.0
    for name, module in layer.named_modules():
        for own_name, shape in full_shapes(module).items():
            is_compact = own_name in vars(module).get("compact_shapes", ())
            if len(shape) < 2:
                continue
            cast_values += 0 if is_compact else shape.numel()
            if "lora_" in name:
                continue
            uses = (shape[0] if len(shape) == 3 else 1) * (experts_share if ".experts." in f".{name}." else 1)
            rows, columns = shape[-2:]
            is_transposed = hasattr(module, "nf") or getattr(module, "is_transposed", False)
            in_features, out_features = (rows, columns) if is_transposed else (columns, rows)
            inputs += uses * in_features
            outputs += uses * out_features
            kept += uses * out_features if len(shape) == 2 else 0
            widest = max(widest, uses * in_features)
    return _Layer(size, cast_values, inputs, outputs, widest, kept)
