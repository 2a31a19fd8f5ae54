"""A source's model in memory, with its own weights or new ones."""

import copy
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from padless.config.options import Frozen
from padless.errors import UserError, cause, warn
from padless.files.hub import ADAPTER_CONFIG
from padless.models.decoding import generation_settings
from padless.models.devices import DTYPES
from padless.models.encoders import is_of_pair_head, start_pair_head
from padless.models.kernels import no_hub_kernels
from padless.models.layers import checkpoint_activations
from padless.models.loaded import LoadedModel
from padless.models.mindspore import read_weights
from padless.models.patches.flat_seq2seq import draw_weights, is_marian_like
from padless.models.rows import start_rows
from padless.models.source import ModelSource, with_rows
from padless.models.trial import try_out

_DROPOUT = re.compile(r"(dropout|dropout_rate|dropout_prob|dropout_p|pdrop)$")
_EXTRA_OUTPUTS = ("output_attentions", "output_hidden_states")


def load_model(
    source: ModelSource,
    device: torch.device,
    *,
    seed: int = 0,
    dropout: float | None = None,
    pairs: bool = False,
    frozen: Frozen | None = None,
    may_share: bool = False,
) -> PreTrainedModel:
    """The stock model, seen to run, in fp32 and with any adapter of the source merged in.

    One that is to be `frozen` under LoRA is the base alone and, if frozen in less than fp32, as its files hold it.
    If it `may_share`, the weights of a model in memory are that model's own tensors, where their type allows.
    """
    config = _working_config(source, dropout)
    options = source.options
    with _building(source):
        torch.default_generator.manual_seed(seed)  # New weights are drawn on the CPU, the same for every device.
        missing: list[str] = []
        if source.loaded:
            is_merged = source.adapter is not None and not frozen
            model = _of_loaded(
                source.loaded, device, keeps_dtype=frozen in ("bf16", "4bit"), shares=may_share and not is_merged
            )
        elif options.from_scratch:
            model = _drawn(_model_class(source, config), source, config)
            missing = list(model.state_dict())
        else:
            model, missing = _pretrained(_model_class(source, config), source, config, frozen)
        fresh = start_pair_head(model, missing, wanted=pairs)
        if fresh and pairs and not options.from_scratch:
            warn(f"{options.name} has no {' and no '.join(fresh)}, so it gets fresh weights for that.")
        if source.adapter and not frozen:
            model = source.adapter.merge_into(model)
        if source.adapter and model.can_generate():
            model.generation_config = GenerationConfig(**generation_settings(source))
        with _blaming_the_config(source):
            try_out(model.to(device).eval(), options.name)
    return model


def empty_model(source: ModelSource, *, dropout: float | None = None) -> Any:
    """With weights that take no memory. Its buffers are real, since no file holds them."""

    def emptied(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    if source.loaded:
        return source.loaded.copy(lambda weight: weight.to("meta", torch.float32))
    config = _working_config(source, dropout)
    emptying = nn.modules.module.register_module_parameter_registration_hook
    with _building(source), _blaming_the_config(source), emptying(emptied):
        return _new(_model_class(source, config), source, config)


def allocate(model: nn.Module, device: torch.device) -> None:
    """Give an empty model's weights memory, to be loaded into. Buffers keep their values."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device)
    for name, buffer in model.named_buffers(remove_duplicate=False):
        buffer.copy_(buffers[name])


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The weights and lasting buffers themselves, a tied one under its first name alone. With LoRA, what is trained."""
    if hasattr(model, "peft_config"):
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    lasting = model.state_dict().keys()
    return {name: tensor for name, tensor in (*model.named_parameters(), *model.named_buffers()) if name in lasting}


def local(tensor: Tensor) -> Tensor:
    """This rank's part."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def is_out_of_memory(error: BaseException) -> bool:
    """Only on a GPU has torch an exception for it."""
    words = isinstance(error, RuntimeError) and re.search("can't allocate memory|out of memory", str(error))
    return bool(words) or isinstance(error, torch.OutOfMemoryError | MemoryError)


@contextmanager
def _building(source: ModelSource) -> Iterator[None]:
    """Build a model without moving the caller's random generator, or fetching code that nobody asked for."""
    with torch.random.fork_rng(devices=[]), nullcontext() if source.options.trust_remote_code else no_hub_kernels():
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


def has_dropout(config: Any) -> bool:
    """Whether it holds a rate for --dropout to set."""
    return any(_DROPOUT.search(name) for part in _parts(config) for name in vars(part))


def _parts(config: Any) -> list[Any]:
    """The config and those inside it, such as an encoder's and a decoder's."""
    inner = (getattr(config, name, None) for name in config.sub_configs)
    return [config, config.get_text_config(), *filter(None, inner)]


def _working_config(source: ModelSource, dropout: float | None) -> Any:
    """The config to train with. The saved model gets the source's own."""
    config = copy.deepcopy(source.config)
    _ask_for_plain_outputs(config)
    for part in _parts(config):
        part._attn_implementation = part._experts_implementation = None  # Either may name a kernel on the Hub.
        for name, value in list(vars(part).items()):
            if dropout is not None and _DROPOUT.search(name) and type(value) in (int, float):  # Not a switch.
                setattr(part, name, dropout)
    return config


def _ask_for_plain_outputs(config: PreTrainedConfig) -> None:
    for part in _parts(config):
        part.return_dict = True
        for name in _EXTRA_OUTPUTS:
            if getattr(part, name, False):
                setattr(part, name, False)


def _of_loaded(loaded: LoadedModel, device: torch.device, *, keeps_dtype: bool, shares: bool) -> PreTrainedModel:
    model = loaded.copy(
        lambda weight: weight.to(device, weight.dtype if keeps_dtype else torch.float32, copy=not shares)
    )
    _ask_for_plain_outputs(model.config)
    if model.is_gradient_checkpointing:  # The owner's may be the reentrant kind, which DDP cannot follow.
        checkpoint_activations(model)
    return model


def _model_class(source: ModelSource, config: PreTrainedConfig) -> Any:
    with _blaming_the_config(source), torch.random.fork_rng(devices=[]):
        return source.kind.model_class(config, source.options.trust_remote_code)


def _new(kind: Any, source: ModelSource, config: Any) -> Any:
    if hasattr(kind, "from_config"):
        return kind.from_config(config, dtype=torch.float32, trust_remote_code=source.options.trust_remote_code)
    return kind._from_config(config, dtype=torch.float32)


def _drawn(kind: Any, source: ModelSource, config: Any) -> Any:
    """A model with random weights."""
    with _blaming_the_config(source):
        model = _new(kind, source, config)
    if is_marian_like(model):
        draw_weights(model)
    return model


@contextmanager
def _place_of_weights(source: ModelSource) -> Iterator[str | None]:
    """What `from_pretrained` is given. It would put on any adapter that lay there, so one is kept out of its sight."""
    if source.options.weights:
        yield None
    elif not source.is_local:
        yield source.options.name
    elif not (source.folder / ADAPTER_CONFIG).exists():
        yield str(source.folder)
    else:
        with tempfile.TemporaryDirectory() as links:
            for file in source.folder.iterdir():
                if file.name != ADAPTER_CONFIG:
                    Path(links, file.name).symlink_to(file.absolute())
            yield links


def _pretrained(kind: Any, source: ModelSource, config: Any, frozen: Frozen | None) -> tuple[Any, list[str]]:
    """And the names of the weights that it lacks, and may."""
    origin = source.origin
    options = origin.options
    name, remedy = options.weights or options.name, "Check the config"
    settings: dict[str, Any] = {"revision": origin.revision}
    if options.weights:
        settings = {"state_dict": read_weights(Path(name).expanduser())}
        remedy = "Give --model its preset, and --model-config its sizes"
    try:
        with _place_of_weights(origin) as place:
            model, report = kind.from_pretrained(
                place,
                config=with_rows(config, source.stored_rows) if source.stored_rows else config,
                output_loading_info=True,
                use_kernels=False,  # Else each `train()` and `eval()` on a GPU swaps in layers fetched from the Hub.
                ignore_mismatched_sizes=True,  # To be named below.
                dtype=DTYPES[source.precision if frozen in ("bf16", "4bit") else "fp32"],
                trust_remote_code=options.trust_remote_code,
                **settings,
            )
    except Exception as error:  # safetensors has exceptions of its own.
        if is_out_of_memory(error):
            raise
        remedy = "Check the files" if source.adapter else "Check the files or, for random weights, pass --from-scratch"
        raise UserError(f"{name}: the weights do not load ({cause(error)}). {remedy}.") from None
    ours, unused = type(model).__name__, sorted(report["unexpected_keys"])
    missing = sorted(weight for weight in report["missing_keys"] if not is_of_pair_head(weight))
    if getattr(model, "is_quantized", False):
        raise UserError(
            f"{name}: its weights are quantised. Give the unquantised model, and for LoRA --frozen-dtype 4bit."
        )
    if mismatched := sorted(report["mismatched_keys"]):
        weight, stored, wanted = mismatched[0]
        raise UserError(f"{name}: {weight} has shape {list(stored)}, and its config asks for {list(wanted)}. {remedy}.")
    if missing and ours not in (source.config.architectures or [ours]):
        theirs = source.config.architectures[0]
        if not source.kind.may_lack_head or any(weight.startswith(model.base_model_prefix + ".") for weight in missing):
            raise source.kind.mismatch(name, f"it is a {theirs}, whose weights lack {missing[0]}")
        if frozen:
            raise UserError(f"{name}: is a {theirs}, whose new head LoRA would not train. Leave out --lora-rank.")
        warn(f"{name} is a {theirs}, which has no head for masked tokens, so it gets a fresh one.")
    elif missing:
        raise UserError(f"{name}: its weights lack {missing[0]}, which its config asks for. {remedy}.")
    if unused and options.weights:
        raise UserError(f"{name}: {options.name} has no place for its {unused[0]}. {remedy}.")
    if unused:
        warn(f"{name}: {ours} has no place for {len(unused)} of its weights, such as {unused[0]!r}; they are left out.")
    if source.stored_rows:
        model.resize_token_embeddings(rows := config.get_text_config().vocab_size, mean_resizing=False)
        start_rows(model, range(source.stored_rows, rows))
    return model, list(report["missing_keys"])
