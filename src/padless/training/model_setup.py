"""From a model's source to a `PackedModel` that has passed the probe, on every rank."""

import copy
import gc
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from padless.batching.assignment import BatchLayout
from padless.config.options import CheckpointingMode, Frozen, MachineOptions, Precision, TrainingMachineOptions
from padless.distributed.parallelize import Parallel, parallelize
from padless.distributed.ranks import Ranks
from padless.errors import UserError, inform, warn
from padless.models import devices
from padless.models.adapters import LoraSpec, adapt, freeze
from padless.models.experts import autocast_experts
from padless.models.flops import sharing_costs
from padless.models.heads import vocabulary_tables
from padless.models.kinds import ModelKind
from padless.models.layers import attention_par, checkpoint_activations, compile_layers, first_layers
from padless.models.lazy import read
from padless.models.lora_targets import table_names
from padless.models.packed import PackedModel, Teacher
from padless.models.probing.context_parallel import check_can_split, check_tokens_mix_only_in_attention
from padless.models.probing.probe import ProbeResult, Setup, probe
from padless.models.rows import blank_rows, start_rows
from padless.models.second import frozen_type, probed_weights
from padless.models.source import ModelSource, rope_barrier
from padless.models.trial import changes_products_in_place
from padless.models.weights import check_runs, load_model
from padless.nn.dropout import quicken_dropout
from padless.nn.head import LogitRule
from padless.planning.splitter import Splitter
from padless.training import memory


@dataclass(frozen=True)
class ModelSettings:
    """What is done to a model as it is loaded. The defaults leave it as it is."""

    shards: int = 1
    seed: int = 0
    dropout: float | None = None
    pair_head: bool = False  # It must have BERT's pooler and next-sentence head.
    balance: float | None = None  # The coefficient of a balance loss, in place of the config's.
    lora: LoraSpec | None = None
    maybe_blank: tuple[int, ...] = ()  # Rows that the adapter also trains, from a new start, if they are blank.
    is_fork: bool = False
    frozen: Frozen | None = None  # How the linear layers are kept, of a model that only ever runs without gradients.
    padded: bool = False  # Whether it must take the micro-batches of a model that is padded.


@dataclass(frozen=True)
class ReadyModel:
    source: ModelSource
    packed: PackedModel  # It is called only through `parallel.module`.
    parallel: Parallel
    layout: BatchLayout
    device: torch.device
    probe: ProbeResult
    compiled: bool
    checkpointing: CheckpointingMode | None
    lora: LoraSpec | None

    @property
    def hf_model(self) -> PreTrainedModel:
        return self.packed.model

    def with_layout(self, **changes: int | bool) -> "ReadyModel":
        return replace(self, layout=replace(self.layout, **changes))  # type: ignore[arg-type]

    def fully_checkpointed(self) -> "ReadyModel":
        """Make the backward pass compute each layer again from now on, and return the model as it then is."""
        checkpoint_activations(self.hf_model, "full")
        if self.compiled:
            compile_layers(self.hf_model)
        layout = self.layout
        if layout.sharing:
            on_gpu = self.device.type == "cuda"
            layout = replace(
                layout, sharing=sharing_costs(self.hf_model, keeps_gathered_keys=on_gpu, is_checkpointed=True)
            )
        return replace(self, layout=layout, checkpointing="full")

    def without_sharing(self, reason: str) -> "ReadyModel":
        """Return the model with every prefix computed for each of its sequences. Its `probe` tells the reason."""
        if not self.layout.sharing:
            return self
        result = replace(self.probe, shares_prefixes=False, sharing_failure=reason)
        return replace(self, layout=replace(self.layout, sharing=None), probe=result)

    def check_groups(self, splitter: Splitter) -> None:
        """Refuse a model whose result would change if some sequences had to share a micro-batch."""
        layout = self.layout
        may_cross_barrier = layout.barrier is not None and layout.barrier < splitter.settings.max_length
        name = self.source.options.name
        if splitter.makes_groups and layout.one_by_one:
            raise UserError(f"{name}: must run each sequence alone, and this task compares them. Give another model.")
        if splitter.makes_groups and may_cross_barrier:
            raise UserError(
                f"{name}: changes all positions of a batch once a sequence has over {layout.barrier} tokens, and this "
                f"task's sequences must share a batch. Give --max-length {layout.barrier}."
            )


@dataclass(frozen=True)
class _Choice:
    """What rank 0's probe tells the other ranks."""

    setup: Setup
    kind: ModelKind
    rule: LogitRule | None
    layout: BatchLayout
    result: ProbeResult
    compiled: bool
    checkpointing: CheckpointingMode | None
    counts_load: bool


def set_up_model(
    source: ModelSource,
    machine: MachineOptions,
    device: torch.device,
    ranks: Ranks,
    max_length: int,
    settings: ModelSettings,
) -> ReadyModel:
    """Load, probe and distribute the model. With `TrainingMachineOptions` it is set up to train, else to evaluate."""
    if source.teacher is None:
        return _set_up(source, machine, device, ranks, max_length, settings)
    set_up_teacher = partial(set_up_frozen, source.teacher, machine, device, ranks, max_length, settings.shards)
    teacher = set_up_teacher()
    model = _set_up(source, machine, device, ranks, max_length, replace(settings, padded=teacher.layout.padded))
    if model.layout.padded and not teacher.layout.padded:
        del teacher
        gc.collect()
        teacher = set_up_teacher(padded=True)
    return _taught_by(model, teacher, max_length)


def _taught_by(model: ReadyModel, teacher: ReadyModel, max_length: int) -> ReadyModel:
    """Give the model its teacher, and return it with a layout that both have passed the probe in."""
    barriers = {each.layout.barrier for each in (model, teacher)}
    crossed = sorted(barrier for barrier in barriers if barrier and barrier < max_length)
    if len(crossed) > 1:
        raise UserError(
            f"The model and its teacher change all positions of a batch at different lengths, {crossed[0]} and "
            f"{crossed[1]} tokens. Give --max-length {crossed[1]}."
        )
    model.packed.teacher = Teacher(teacher.packed)
    if not teacher.layout.sharing:
        model = model.without_sharing("the teacher fails the probe")
    layout = replace(
        model.layout,
        barrier=min(filter(None, barriers), default=None),
        one_by_one=model.layout.one_by_one or teacher.layout.one_by_one,
    )
    of_teacher = replace(teacher.probe, shares_prefixes=model.probe.shares_prefixes)
    return replace(model, layout=layout, probe=replace(model.probe, teacher=of_teacher))


def _set_up(
    source: ModelSource,
    machine: MachineOptions,
    device: torch.device,
    ranks: Ranks,
    max_length: int,
    settings: ModelSettings,
) -> ReadyModel:
    precision = devices.choose_precision(machine.precision, device, machine.gpu_precision)
    check_can_split(source, machine.context_parallel, max_length)
    model = _load(source, settings, device, ranks)
    usual_tokens = memory.usual_micro_tokens(device, precision, source.kind) * ranks.context.size
    layout = BatchLayout(
        micro_tokens=machine.micro_tokens or usual_tokens,
        padded=settings.padded,
        barrier=rope_barrier(source.config),
        few_sizes=device.type != "cpu",
        attention_par=attention_par(model),
    )
    if machine.share_prefixes and source.kind.is_causal:
        is_checkpointed = isinstance(machine, TrainingMachineOptions) and machine.checkpointing is not None
        sharing = sharing_costs(model, keeps_gathered_keys=device.type == "cuda", is_checkpointed=is_checkpointed)
        layout = replace(layout, sharing=sharing)
    lora = _add_lora(source, model, settings, device, ranks)
    if settings.frozen:
        freeze(model, settings.frozen, device)
        for weight in probed_weights(model):
            weight.requires_grad_()
    if precision != "fp32":
        autocast_experts(model)

    choice = ranks.run_on_rank_zero(
        lambda: _probe(model, source, machine, precision, layout, max_length, device, settings)
    )
    if settings.shards > 1:
        gc.collect()  # The patches tie the probed copy into cycles, and its memory is needed now.
    choice.setup.apply(model)
    if device.type == "cpu":
        quicken_dropout(model)
    packed = PackedModel(model, choice.kind, choice.rule, precision, settings.balance)
    packed.context = ranks.context
    packed.counts_load = choice.counts_load
    if settings.frozen:
        packed.requires_grad_(False).eval()
    if settings.frozen and settings.shards > 1:
        parallel = parallelize(packed, ranks, device, TrainingMachineOptions(), settings.shards)
    elif isinstance(machine, TrainingMachineOptions):
        machine = replace(machine, compile=choice.compiled).with_checkpointing(choice.checkpointing)
        parallel = parallelize(packed, ranks, device, machine, settings.shards)
    else:
        parallel = Parallel(packed.to(device), ranks)
    return ReadyModel(
        source, packed, parallel, choice.layout, device, choice.result, choice.compiled, choice.checkpointing, lora
    )


def set_up_frozen(
    source: ModelSource,
    machine: MachineOptions,
    device: torch.device,
    ranks: Ranks,
    max_length: int,
    shards: int = 1,
    *,
    padded: bool = False,
    seed: int = 0,
) -> ReadyModel:
    """Load and probe a second model, to be called under `torch.no_grad`. It stays in eval mode, and is not compiled."""
    precision = devices.choose_precision(machine.precision, device, machine.gpu_precision)
    settings = ModelSettings(shards=shards, seed=seed, balance=0.0, frozen=frozen_type(precision), padded=padded)
    return _set_up(source, machine.without_training(), device, ranks, max_length, settings)


def _load(source: ModelSource, settings: ModelSettings, device: torch.device, ranks: Ranks) -> PreTrainedModel:
    """Return the model with its weights. If it is to be sharded, none of those has been read yet."""
    home = devices.HOST if settings.lora or settings.frozen or settings.shards > 1 else device
    if source.loaded:  # Moved first, so that the copy that trains can share its tensors.
        source.loaded.model.to(device)
        home = device
    frozen = settings.lora.options.frozen if settings.lora else None
    if settings.frozen and not source.adapter:  # An adapter is merged in fp32.
        frozen = settings.frozen
    loaded = []

    def load() -> None:
        model = load_model(
            source,
            home,
            seed=settings.seed,
            dropout=settings.dropout,
            pairs=settings.pair_head,
            frozen=frozen,
            may_share=True,
            lazy=settings.shards > 1,
        )
        loaded.append(model)

    ranks.run_on_all_ranks(load)  # So that all ranks learn of one's error.
    return loaded[0]


def _add_lora(
    source: ModelSource, model: PreTrainedModel, settings: ModelSettings, device: torch.device, ranks: Ranks
) -> LoraSpec | None:
    """Give the model the adapter, and return that with any rows that the weights show it must train too."""
    lora = settings.lora
    if lora is None:
        return None
    name = source.options.name
    blank = ranks.run_on_rank_zero(lambda: blank_rows(model, settings.maybe_blank))
    if blank and settings.is_fork:
        raise UserError(
            f"{name} has never learnt the ids {blank}, and the forked adapter does not train them. Leave out "
            "--from-checkpoint, and give --model that run's merged model."
        )
    if blank and source.loaded and source.loaded.is_peft:
        indices = dict.fromkeys(table_names(model), sorted({*lora.rows, *blank}))
        raise UserError(
            f"{name} has never learnt the ids {blank}, which the data needs, and its adapter does not train them. "
            f"Give its LoraConfig trainable_token_indices={indices}, or give the plain model with lora_rank."
        )
    if source.loaded and (blank or lora.rows):
        # Trained rows are written into these frozen tables, which are the owner's own tensors so far.
        for table in {module.weight for module in vocabulary_tables(model)}:
            table.data = table.data.clone()
    if blank:
        inform(f"{name} has never learnt the ids {blank}, so their rows start anew and are trained.")
        lora = replace(lora, rows=sorted({*lora.rows, *blank}))
        start_rows(model, blank)
    adapt(model, lora, device, settings.seed)
    return lora


def _probe(
    model: PreTrainedModel,
    source: ModelSource,
    machine: MachineOptions,
    precision: Precision,
    layout: BatchLayout,
    max_length: int,
    device: torch.device,
    settings: ModelSettings,
) -> _Choice:
    """A model that is to be sharded may not fit on one device, so only its first layers are probed."""
    if settings.shards > 1:
        model = _first_layers_read(model, device)
        check_runs(source, model)
    model.to(device)
    training = machine if isinstance(machine, TrainingMachineOptions) else TrainingMachineOptions()
    checkpointing = training.checkpointing
    if checkpointing == "selective" and changes_products_in_place(model, precision):
        warn(f"{source.options.name} overwrites what selective activation checkpointing keeps, so it gets full.")
        checkpointing = "full"
    if checkpointing:  # Before it is compiled, so that what is probed is what trains.
        checkpoint_activations(model, checkpointing)
    probed = probe(
        model,
        source.kind,
        source.options.name,
        precision,
        layout,
        max_length,
        require_packed=machine.require_packed,
        compile=bool(training.compile),
        balance=settings.balance,
    )
    if machine.context_parallel > 1:
        check_tokens_mix_only_in_attention(probed, source.options.name, max_length)
    packed = probed.packed
    return _Choice(
        probed.setup,
        packed.kind,
        packed.rule,
        probed.layout,
        probed.result,
        probed.compiled,
        checkpointing,
        packed.counts_load,
    )


def _first_layers_read(lazy: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    """Return a copy of the model, cut to its first layers, with its weights read onto the device."""
    with first_layers(lazy):
        weights = {
            id(weight): nn.Parameter(read(weight).to(device, copy=True), weight.requires_grad)
            for weight in lazy.parameters()
        }
        return copy.deepcopy(lazy, weights).to(device)
