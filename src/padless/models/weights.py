"""A source's model in memory, with its own weights or new ones."""

import copy
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from padless.config.options import Frozen
from padless.errors import UserError, cause, need_extra, warn
from padless.files.hub import ADAPTER_CONFIG
from padless.models.decoding import generation_settings
from padless.models.devices import DTYPES
from padless.models.encoders import is_of_pair_head, start_pair_head
from padless.models.experts import keep_expert_capacity
from padless.models.four_bit import dequantized
from padless.models.heads import head_modules, is_within, restart_output_layer
from padless.models.kernels import no_hub_kernels
from padless.models.layers import checkpoint_activations
from padless.models.lazy import lazy_weights, read, read_buffers, replace_weights
from padless.models.loaded import LoadedModel
from padless.models.mindspore import read_weights
from padless.models.patches.flat_seq2seq import draw_weights, is_marian_like
from padless.models.rows import start_rows
from padless.models.source import ModelSource, with_rows
from padless.models.trial import try_out
from padless.models.weight_files import unread_tensors

ModelClass = type[PreTrainedModel]  # Or an auto class.

_DROPOUT_KEY = re.compile(r"(dropout|dropout_rate|dropout_prob|dropout_p|pdrop)$")
_NARROW = ("bf16", "4bit")  # Frozen types for which the weights need never be widened to fp32.
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states")


class _LoadingInfo(TypedDict):
    """What `from_pretrained` reports."""

    missing_keys: Collection[str]
    unexpected_keys: Collection[str]
    mismatched_keys: Collection[tuple[str, torch.Size, torch.Size]]  # The stored shape, then the config's.


def load_model(
    source: ModelSource,
    device: torch.device,
    *,
    seed: int = 0,
    dropout: float | None = None,
    pairs: bool = False,
    frozen: Frozen | None = None,
    may_share: bool = False,
    lazy: bool = False,
) -> PreTrainedModel:
    """Return the source's transformers model, in fp32, with any adapter merged in, after a trial forward pass.

    Args:
        pairs: Whether the pooler and the next-sentence head will be trained.
        frozen: How LoRA will keep the weights. With it the base comes without its adapter and, unless it is "fp32", in
            the precision of its files.
        may_share: Whether the weights of a model in memory may be that model's own tensors, where their type allows.
        lazy: Whether to leave the weights unread, on the host. Such a model cannot run, and so gets no trial.
    """
    config = _working_config(source, dropout)
    options = source.options
    with _building(source):
        torch.default_generator.manual_seed(seed)  # New weights are drawn on the CPU, the same for every device.
        missing: list[str] = []
        if source.loaded:
            is_merged = source.adapter is not None and not frozen
            shares = may_share and not is_merged
            model = _copy_of_loaded(source.loaded, device, keeps_dtype=frozen in _NARROW, shares=shares)
            _set_dropout([*_all_configs(model.config), *model.modules()], dropout)
        elif options.from_scratch:
            model = _from_scratch(source, config, lazy=lazy)
            missing = list(model.state_dict())
        else:
            model, missing = _from_pretrained(source, config, frozen, lazy=lazy)
            if source.has_new_head:
                restart_output_layer(model, seed)
        fresh_parts = start_pair_head(model, missing, wanted=pairs) if source.kind.has_vocabulary_head else []
        if fresh_parts and pairs and not options.from_scratch:
            warn(f"{options.name} has no {' and no '.join(fresh_parts)}, so it gets fresh weights for that.")
        if source.adapter and not frozen:
            model = source.adapter.merge_into(model)
        if source.adapter and model.can_generate():
            model.generation_config = GenerationConfig(**generation_settings(source))
    keep_expert_capacity(model)
    if lazy:
        read_buffers(model)
    else:
        check_runs(source, model.to(device))
    return model.eval()


def check_runs(source: ModelSource, model: PreTrainedModel) -> None:
    """Refuse the source's model if a trial forward pass fails."""
    with _building(source), _blaming_the_config(source):
        try_out(model.eval(), source.options.name)


def empty_model(source: ModelSource, *, dropout: float | None = None) -> PreTrainedModel:
    """Return the model with its weights on the meta device. Its buffers are real, since no file holds them."""

    def to_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> nn.Parameter:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    if source.loaded:
        return source.loaded.copy(lambda weight: weight.to("meta", torch.float32))
    config = _working_config(source, dropout)
    with (
        _building(source),
        _blaming_the_config(source),
        register_module_parameter_registration_hook(to_meta),  # type: ignore[arg-type]
    ):
        return _from_config(_model_class(source, config), source, config)


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give an empty model's weights memory, to be loaded into. Buffers keep their values."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        buffer.copy_(buffers[name])


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the live tensors that a checkpoint holds. A tied weight comes under its first name alone.

    These are the weights and the persistent buffers or, with LoRA, only the weights that are trained.
    """
    if hasattr(model, "peft_config"):
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    persistent = model.state_dict().keys()
    tensors = (*model.named_parameters(), *model.named_buffers())
    return {name: tensor for name, tensor in tensors if name in persistent}


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor, or all of one that is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether a lack of memory raised this error. Only on a GPU has torch an exception class for it."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(re.search("can't allocate memory|out of memory", str(error)))


@contextmanager
def _building(source: ModelSource) -> Iterator[None]:
    """Build a model without moving the caller's random generator, or fetching code that nobody asked for."""
    kernel_policy = nullcontext() if source.options.trust_remote_code else no_hub_kernels()
    with torch.random.fork_rng(devices=[]), kernel_policy:
        yield


@contextmanager
def _blaming_the_config(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Sizes that do not go together fail in any way.
        if is_out_of_memory(error) or isinstance(error, UserError):
            raise
        failure = f"{type(error).__name__}: {cause(error)}"
        raise UserError(f"{source.options.name}: the model does not run ({failure}). Check its config.") from None


def has_dropout(config: PreTrainedConfig) -> bool:
    """Return whether the config holds a probability for --dropout to set."""
    return any(_DROPOUT_KEY.search(name) for sub_config in _all_configs(config) for name in vars(sub_config))


def _all_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """Return the config and those inside it, such as an encoder's and a decoder's."""
    sub_configs = (getattr(config, name, None) for name in config.sub_configs)
    return [config, config.get_text_config(), *filter(None, sub_configs)]


def _working_config(source: ModelSource, dropout: float | None) -> PreTrainedConfig:
    """Return the config to train with. The saved model gets the source's own."""
    config = copy.deepcopy(source.config)
    _ask_for_plain_outputs(config)
    for sub_config in _all_configs(config):
        if source.four_bit:
            vars(sub_config).pop("quantization_config", None)
        sub_config._attn_implementation = sub_config._experts_implementation = (
            None  # Either may name a kernel on the Hub.
        )
    _set_dropout(_all_configs(config), dropout)
    return config


def _set_dropout(holders: Iterable[PreTrainedConfig | nn.Module], dropout: float | None) -> None:
    """Set each dropout probability that these configs or modules hold, unless `dropout` is None."""
    if dropout is None:
        return
    for holder in holders:
        if isinstance(holder, nn.Dropout):
            holder.p = dropout
        for name, value in list(vars(holder).items()):
            if _DROPOUT_KEY.search(name) and type(value) in (int, float):  # Not a switch.
                vars(holder)[name] = dropout  # A config would refuse a float where its default is the integer 0.


def _ask_for_plain_outputs(config: PreTrainedConfig) -> None:
    for sub_config in _all_configs(config):
        sub_config.return_dict = True
        for name in _EXTRA_OUTPUTS:
            if getattr(sub_config, name, False):
                setattr(sub_config, name, False)


def _copy_of_loaded(loaded: LoadedModel, device: torch.device, *, keeps_dtype: bool, shares: bool) -> PreTrainedModel:
    model = loaded.copy(
        lambda weight: weight.to(device, weight.dtype if keeps_dtype else torch.float32, copy=not shares)
    )
    _ask_for_plain_outputs(model.config)
    # transformers renames the model's own property in 5.27, but not the modules' attribute.
    if any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
        # The owner's may be the reentrant kind, which DDP cannot follow.
        checkpoint_activations(model)
    return model


def _model_class(source: ModelSource, config: PreTrainedConfig) -> ModelClass:
    with _blaming_the_config(source), torch.random.fork_rng(devices=[]):
        return source.kind.model_class(config, source.options.trust_remote_code)


def _from_config(model_class: ModelClass, source: ModelSource, config: PreTrainedConfig) -> PreTrainedModel:
    if hasattr(model_class, "from_config"):  # Only an auto class has the public method.
        return model_class.from_config(config, dtype=torch.float32, trust_remote_code=source.options.trust_remote_code)
    return model_class._from_config(config, dtype=torch.float32)


def _from_scratch(source: ModelSource, config: PreTrainedConfig, *, lazy: bool) -> PreTrainedModel:
    """Return a model with random weights."""
    model_class = _model_class(source, config)
    with _blaming_the_config(source), lazy_weights() if lazy else nullcontext():
        model = _from_config(model_class, source, config)
    if is_marian_like(model):
        draw_weights(model)
    return model


@contextmanager
def _pretrained_path(source: ModelSource) -> Iterator[str]:
    """Yield the path for `from_pretrained`. It would apply any adapter that lay there, so one is hidden from it."""
    if not source.is_local:
        yield source.options.name
    elif not (source.folder / ADAPTER_CONFIG).exists():
        yield str(source.folder)
    else:
        with tempfile.TemporaryDirectory() as links:
            for file in source.folder.iterdir():
                if file.name != ADAPTER_CONFIG:
                    Path(links, file.name).symlink_to(file.absolute())
            yield links


def _from_pretrained(
    source: ModelSource, config: PreTrainedConfig, frozen: Frozen | None, *, lazy: bool
) -> tuple[PreTrainedModel, list[str]]:
    """Return the model with its stored weights, and the names of those that the files may lack, and do."""
    origin = source.origin
    options = origin.options
    name = options.weights or options.name
    # Given tensors and no path, an auto class could not find the code that comes with a model.
    empty = empty_model(source) if lazy or source.four_bit else None
    model_class = _model_class(source, config) if empty is None else type(empty)
    if source.four_bit:
        need_extra("4bit", "bitsandbytes", f"{name}, which is saved in 4 bits,")
    load = partial(
        model_class.from_pretrained,
        config=with_rows(config, source.stored_rows) if source.stored_rows else config,
        output_loading_info=True,
        use_kernels=False,  # Else each `train()` and `eval()` on a GPU swaps in layers fetched from the Hub.
        ignore_mismatched_sizes=True,  # `_check_loading` names them.
        dtype=DTYPES[source.precision if frozen in _NARROW else "fp32"],
        trust_remote_code=options.trust_remote_code,
    )
    foreign_weights = read_weights(Path(name).expanduser()) if options.weights else None  # It names its own faults.
    try:
        if foreign_weights is not None:
            model, loading_info = load(None, state_dict=foreign_weights)
        elif source.four_bit:
            model, loading_info = load(None, state_dict=dequantized(unread_tensors(origin), empty))
            if not lazy:
                replace_weights(model, lambda weight: read(weight).clone(memory_format=torch.contiguous_format))
                read_buffers(model)
        elif lazy:
            model, loading_info = load(None, state_dict=unread_tensors(origin))
        else:
            with _pretrained_path(origin) as path:
                model, loading_info = load(path, revision=origin.revision)
    except Exception as error:  # safetensors has exceptions of its own.
        if is_out_of_memory(error):
            raise
        remedy = "Check the files" if source.adapter else "Check the files or, for random weights, pass --from-scratch"
        raise UserError(f"{name}: the weights do not load ({cause(error)}). {remedy}.") from None
    _check_loading(model, loading_info, source, is_frozen=frozen is not None)
    if source.stored_rows:
        rows = config.get_text_config().vocab_size
        model.resize_token_embeddings(rows, mean_resizing=False)
        start_rows(model, range(source.stored_rows, rows))
    return model, list(loading_info["missing_keys"])


def _of_the_body(model: PreTrainedModel, loading_info: _LoadingInfo) -> _LoadingInfo:
    """Leave out what a change of heads explains: the new one's weights, and those of the old one."""
    head = head_modules(model)
    parts = [name for name, _ in model.base_model.named_children() if name != "pooler"]
    body = [*parts, *(f"{model.base_model_prefix}.{name}" for name in parts)]
    return {
        "missing_keys": [key for key in loading_info["missing_keys"] if not is_within(key, head)],
        "unexpected_keys": [key for key in loading_info["unexpected_keys"] if is_within(key, body)],
        "mismatched_keys": [entry for entry in loading_info["mismatched_keys"] if not is_within(entry[0], head)],
    }


def _check_loading(model: PreTrainedModel, loading_info: _LoadingInfo, source: ModelSource, *, is_frozen: bool) -> None:
    """Refuse stored weights that do not fit the model, and warn of those that are new or left out."""
    options = source.origin.options
    name = options.weights or options.name
    remedy = "Give --model its preset, and --model-config its sizes" if options.weights else "Check the config"
    if getattr(model, "is_quantized", False):
        raise UserError(
            f"{name}: its weights are quantized, and not to bitsandbytes' 4 bits. Give the unquantized model, and for "
            "LoRA --frozen-dtype 4bit."
        )
    if not source.kind.has_vocabulary_head and (source.has_new_head or source.origin.head != source.head):
        loading_info = _of_the_body(model, loading_info)
    if loading_info["mismatched_keys"]:
        key, stored, wanted = min(loading_info["mismatched_keys"])
        raise UserError(f"{name}: {key} has shape {list(stored)}, and its config asks for {list(wanted)}. {remedy}.")

    class_name = type(model).__name__
    architectures = source.config.architectures or [class_name]
    missing = sorted(key for key in loading_info["missing_keys"] if not is_of_pair_head(key))
    if not source.kind.has_vocabulary_head:  # Its pooler is no spare part.
        missing = sorted(loading_info["missing_keys"])
    if missing and class_name in architectures:
        raise UserError(f"{name}: its weights lack {missing[0]}, which its config asks for. {remedy}.")
    if missing:
        saved_as = architectures[0]
        lacks_body = any(key.startswith(model.base_model_prefix + ".") for key in missing)
        if lacks_body or not source.kind.may_lack_head:
            raise source.kind.mismatch(name, f"it is a {saved_as}, whose weights lack {missing[0]}")
        if is_frozen:
            raise UserError(f"{name}: is a {saved_as}, whose new head LoRA would not train. Leave out --lora-rank.")
        warn(f"{name} is a {saved_as}, which has no head for masked tokens, so it gets a fresh one.")

    unused = sorted(loading_info["unexpected_keys"])
    if unused and options.weights:
        raise UserError(f"{name}: {options.name} has no place for its {unused[0]}. {remedy}.")
    if unused:
        warn(
            f"{name}: {class_name} has no place for {len(unused)} of its weights, such as {unused[0]!r}; "
            "they are left out."
        )
