"""A model for a task: by name, folder or preset, or as an adapter on one of those."""

import copy
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    PreTrainedConfig,
)

from padless.config.options import ModelOptions, Precision
from padless.data.encoding.tokenizer import Tokenizer, load_tokenizer
from padless.errors import UserError, cause, naming, suggestion, warn
from padless.files import hub
from padless.models.devices import DTYPES
from padless.models.kinds import ModelKind, kind_of
from padless.models.loaded import LoadedModel
from padless.models.saved_adapters import SavedAdapter, read_adapter

PRESETS = {file.parent.name: file.parent for file in sorted(Path(__file__).parent.glob("presets/*/config.json"))}
_SAMPLE_BYTES = 2**20
_SIZES = ("vocab_size", "decoder_vocab_size")
_OF_BOTH_SIDES = {
    "num_hidden_layers": "layers",
    "num_attention_heads": "attention_heads",
    "intermediate_size": "ffn_dim",
}


@dataclass(frozen=True)
class ModelSource:
    """What can be known of a model without loading its weights."""

    options: ModelOptions
    kind: ModelKind
    folder: Path
    config: Any
    config_json: dict[str, Any]  # As written, with keys that transformers would drop or rename.
    added_ids: Sequence[int] = ()  # Of the run's tokens that the model's own tokenizer lacks.
    stored_rows: int | None = None  # Of the embedding in its files, where the config above has another number.
    adapter: SavedAdapter | None = None
    base: "ModelSource | None" = None  # The model under that adapter.
    loaded: LoadedModel | None = None  # The weights, where they are in memory. `folder` then holds only small files.

    @property
    def origin(self) -> "ModelSource":
        """The source whose files hold the weights: an adapter's base, or else this one."""
        return self.base or self

    def folder_with(self, *patterns: str) -> Path:
        """The folder from which such files are taken: an adapter's own if it has any, else its base's."""
        has_own = any(file.is_file() for pattern in patterns for file in self.folder.glob(pattern))
        return self.folder if has_own else self.origin.folder

    @property
    def is_local(self) -> bool:
        return bool(self.loaded) or self.folder in PRESETS.values() or Path(self.options.name).expanduser().exists()

    @property
    def revision(self) -> str | None:
        """The commit, of a model on the Hub."""
        return None if self.is_local else self.folder.name

    @property
    def address(self) -> str:
        """Its name, as it would be found from any working folder."""
        return (
            str(Path(self.options.name).expanduser().absolute())
            if Path(self.options.name).expanduser().exists()
            else self.options.name
        )

    @property
    def precision(self) -> Precision:
        """Of its files, as its config states it."""
        stated = None if self.options.from_scratch else self.config.dtype or self.config.get_text_config().dtype
        return next((name for name, dtype in DTYPES.items() if dtype == stated), "fp32")

    def digest(self) -> str:
        """Of the config and the weights: their revision on the Hub, or a sample of each file, as all would be slow."""
        if self.loaded:
            return self.loaded.digest
        found, files = hashlib.sha256(json.dumps(self.config_json, sort_keys=True).encode()), []
        if self.adapter:
            found.update(json.dumps([self.origin.digest(), self.adapter.settings], sort_keys=True).encode())
            files = [self.adapter.weights_file]
        elif self.options.weights:
            files = [Path(self.options.weights).expanduser()]
        elif not self.options.from_scratch and not self.is_local:
            found.update(self.folder.name.encode())
        elif not self.options.from_scratch:
            files = _weight_files(self.folder)
        for file in files:
            with file.open("rb") as stream:
                for eighth in range(8):
                    stream.seek(file.stat().st_size * eighth // 8)
                    found.update(stream.read(_SAMPLE_BYTES))
        return found.hexdigest()

    def fitted(self, tokenizer: Tokenizer, *, may_grow: bool) -> "ModelSource":
        """With a row for each of the tokenizer's ids. A trained model grows only for its own tokenizer, extended."""
        rows, own = self.config.get_text_config().vocab_size, tokenizer.vocabulary
        if not self.options.from_scratch and (self.options.tokenizer or tokenizer.is_extended):
            with suppress(UserError):  # The model may have no tokenizer of its own.
                own = load_tokenizer(str(self.folder_with(*hub.TOKENIZER_FILES))).vocabulary
        if moved := sum(tokenizer.vocabulary.get(token) != number for token, number in own.items()):
            warn(f"{tokenizer.name} lacks, or gives other ids to, {moved:,} of the model's own tokens.")
        beyond = {token for token, number in tokenizer.vocabulary.items() if number >= rows}
        is_extension = not moved and (beyond - tokenizer.hf_tokenizer.get_added_vocab().keys()).isdisjoint(own)
        if beyond and self.loaded:
            raise UserError(
                f"The tokenizer has {tokenizer.size} ids, but the embedding of {self.options.name} has {rows} rows. "
                f"Call model.resize_token_embeddings({tokenizer.size}) first, or give the model's own tokenizer."
            )
        if beyond and not (may_grow and (self.options.from_scratch or is_extension)):
            raise UserError(
                f"{tokenizer.name}: the tokenizer has {tokenizer.size} ids, but the embedding of {self.options.name} "
                f"has {rows} rows. Use the model's own tokenizer, which `train` can extend with --add-tokens."
            )
        added = (
            []
            if moved
            else sorted(n for token, n in tokenizer.vocabulary.items() if token not in own or token in beyond)
        )
        return replace(self.grown(tokenizer.size), added_ids=added)

    def grown(self, size: int) -> "ModelSource":
        return self.resized(max(size, self.config.get_text_config().vocab_size))

    def resized(self, size: int) -> "ModelSource":
        """With so many rows in its embedding and its head."""
        rows = self.config.get_text_config().vocab_size
        if size == rows:
            return self
        written = copy.deepcopy(self.config_json)
        for part in (written, written.get("text_config", {})):
            part |= {name: size for name in _SIZES if part.get(name) == rows}
        written.get("text_config", written)["vocab_size"] = size
        return replace(
            self, config=with_rows(self.config, size), config_json=written, stored_rows=self.stored_rows or rows
        )


def with_rows(config: Any, rows: int) -> Any:
    """A copy for an embedding of this size."""
    text = (config := copy.deepcopy(config)).get_text_config()
    for name in [name for name in _SIZES if getattr(text, name, None) == text.vocab_size]:
        setattr(text, name, rows)
    return config


def is_preset(name: str) -> bool:
    """A model's folder of the same name comes first."""
    return name in PRESETS and not Path(name, "config.json").exists()


def open_source(options: ModelOptions, kinds: Sequence[ModelKind]) -> ModelSource:
    """Open the model that `options` name, or the adapter on its base, as the first of these kinds that suits it."""
    path = Path(options.name).expanduser()
    if options.revision and (is_preset(options.name) or path.exists()):
        raise UserError(f"--revision would do nothing: {options.name} is not on the Hugging Face Hub. Leave it out.")
    is_other_file = path.suffix == ".ckpt" or (path.is_file() and path.name != hub.ADAPTER_CONFIG)
    if not is_preset(options.name) and not is_other_file:
        folder = hub.locate(options.name, options.revision)
        if (folder / hub.ADAPTER_CONFIG).is_file():
            return _open_adapter(options, kinds, folder)
    return _open_model(options, kinds)


def open_loaded(loaded: LoadedModel, options: ModelOptions, kinds: Sequence[ModelKind]) -> ModelSource:
    """Describe a model that is in memory. A PEFT model is an adapter on its base, as if it had been saved."""
    kind = kind_of(loaded.base)
    if kind not in kinds:
        raise kinds[0].mismatch(options.name, f"it is a {type(loaded.base).__name__}")
    folder, adapter_folder = loaded.write_small_files()
    config = copy.deepcopy(loaded.base.config)
    config.dtype = loaded.base.dtype
    config_json = json.loads((folder / "config.json").read_bytes())
    base = ModelSource(options, kind, folder, config, config_json, loaded=loaded)
    if adapter_folder is None:
        return base
    return replace(base, adapter=read_adapter(options.name, adapter_folder), base=base)


def _open_adapter(options: ModelOptions, kinds: Sequence[ModelKind], folder: Path) -> ModelSource:
    if options.from_scratch:
        raise UserError(f"{options.name}: is an adapter, which needs its base's weights. Leave out --from-scratch.")
    adapter = read_adapter(options.name, folder)
    has_tokenizer = bool(hub.read_files(folder, hub.TOKENIZER_FILES))
    name, revision = _base_of(adapter, folder)
    of_base = replace(
        options,
        name=name,
        revision=revision,
        tokenizer=options.tokenizer or (str(folder) if has_tokenizer else None),
        config=(*adapter.base_options.get("config", ()), *(options.config or ())) or None,
        weights=options.weights or adapter.base_options.get("weights"),
    )
    with naming(f"{options.name}: its base, which base_model_name_or_path names in {hub.ADAPTER_CONFIG}"):
        base = _open_model(of_base, kinds)
    return ModelSource(options, base.kind, folder, base.config, base.config_json, adapter=adapter, base=base)


def _base_of(adapter: SavedAdapter, folder: Path) -> tuple[str, str | None]:
    """The name and revision of an adapter's base. Weights beside it come last, since they may be its own merge."""
    name = str(adapter.settings.get("base_model_name_or_path") or "")
    revision = adapter.settings.get("revision")
    is_local = Path(adapter.name).expanduser().exists()
    has_weights = is_local and (folder / "config.json").is_file() and _weight_files(folder)
    if has_weights and not _can_be_found(name, revision):
        warn(
            f"{adapter.name}: the adapter's base ({name or 'unnamed'}) was not found, so it is put on the weights "
            f"beside it. If those are its merge, it is applied twice: move {hub.ADAPTER_CONFIG} away."
        )
        return str(folder), None
    if not name:
        raise UserError(f"{folder / hub.ADAPTER_CONFIG}: names no base. Set its base_model_name_or_path.")
    return name, revision


def _can_be_found(name: str, revision: str | None) -> bool:
    try:
        return bool(name) and (is_preset(name) or (hub.locate(name, revision) / "config.json").is_file())
    except UserError:
        return False


def _weight_files(folder: Path) -> list[Path]:
    files = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    return sorted(file for file in files if file.name not in hub.ADAPTER_WEIGHTS)


def _open_model(options: ModelOptions, kinds: Sequence[ModelKind]) -> ModelSource:
    path, changes = Path(options.name).expanduser(), {}
    if is_preset(options.name):
        path, options = PRESETS[options.name], replace(options, from_scratch=not options.weights)
        if options.tokenizer:
            changes = _fitting_preset(
                path, load_tokenizer(options.tokenizer, trust_remote_code=options.trust_remote_code)
            )
    if path.suffix == ".ckpt":
        raise UserError(f"{path}: holds weights alone. Give it to --weights, and --model a preset such as bert-base.")
    folder = hub.locate(str(path) if path.exists() else options.name, options.revision)
    file = path if path.is_file() else folder / "config.json"
    if not file.is_file():
        hint = f"Did you mean {path / 'model'}?" if (folder / "model").is_dir() else "Give --model a model's folder."
        if (folder / "checkpoint.json").exists():
            hint = "It is a checkpoint: make a model of it with `padless export`, or fork with --from-checkpoint."
        raise UserError(f"{options.name}: holds no config.json. {hint}")
    try:
        _register_our_own(written := json.loads(file.read_bytes()))
        config = AutoConfig.from_pretrained(file, trust_remote_code=options.trust_remote_code)
        if changes := changes | _changes(options.config or (), config):
            kind, written = type(config), written | changes
            if folder in PRESETS.values() and written.get("normalize_before"):  # Marian has no pre-norm.
                kind, written = transformers.PegasusConfig, written | {"model_type": "pegasus"}
            config = kind.from_dict({**written, "_name_or_path": config._name_or_path})
    except UserError:
        raise
    except Exception as error:  # Config classes validate with exceptions of their own.
        raise UserError(
            f"{options.name}: the config does not load ({cause(error)}). Mend it, upgrade transformers or, "
            "if the model comes with code that you trust, pass --trust-remote-code."
        ) from None
    return ModelSource(options, _kind_for(config, kinds, options.name, folder), folder, config, written)


def _fitting_preset(folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the entries of a preset's config that follow from the tokenizer."""
    pad = tokenizer.hf_tokenizer.pad_token_id
    changes = {"vocab_size": tokenizer.size, "pad_token_id": pad}
    if "decoder_layers" in json.loads((folder / "config.json").read_bytes()):
        changes |= {"decoder_start_token_id": pad, "eos_token_id": tokenizer.hf_tokenizer.eos_token_id}
    return changes


def _kind_for(config: PreTrainedConfig, kinds: Sequence[ModelKind], name: str, folder: Path) -> ModelKind:
    for kind in kinds:
        if kind.auto_class(config) is None:
            continue
        if folder in PRESETS.values() and not kind.has_presets:
            raise kind.mismatch(name, "it is a preset for masked training")
        return kind
    is_decoder = getattr(config, "is_decoder", False)
    raise kinds[0].mismatch(name, "its config has is_decoder" if is_decoder else f"it is a {config.model_type} model")


def _changes(words: tuple[str, ...], config: Any) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for name, is_set, text in (word.partition("=") for word in words):
        names = [config.attribute_map.get(name, name)]
        if name in _OF_BOTH_SIDES and hasattr(config, "decoder_layers"):
            names = [f"{side}_{_OF_BOTH_SIDES[name]}" for side in ("encoder", "decoder")]
        if not is_set or not hasattr(config, names[0]):
            hint = suggestion(name, config.to_dict())
            raise UserError(f"--model-config {name}: give NAME=VALUE, with a name from the model's config.{hint}")
        changes |= dict.fromkeys(names, text)
        with suppress(ValueError):
            changes |= dict.fromkeys(names, json.loads({"True": "true", "False": "false"}.get(text, text)))
    if getattr(config, "layer_types", None) and "num_hidden_layers" in changes:
        changes.setdefault("layer_types", config.layer_types[: changes["num_hidden_layers"]])
    return changes


def _register_our_own(written: dict[str, Any]) -> None:
    """So that padless runs its own copy of the code, and never the folder's."""
    if written.get("model_type") == "nezha_learned":
        from padless.models.presets.nezha.modeling_nezha import NezhaConfig, NezhaForMaskedLM

        AutoConfig.register(NezhaConfig.model_type, NezhaConfig, exist_ok=True)
        AutoModelForMaskedLM.register(NezhaConfig, NezhaForMaskedLM, exist_ok=True)


def rope_barrier(config: Any) -> int | None:
    """LongRoPE switches its frequencies for a whole batch once any sequence is longer than this."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(inner for inner in rope.values() if isinstance(inner, dict))]
    return next((k["original_max_position_embeddings"] for k in kinds if k.get("rope_type") == "longrope"), None)
