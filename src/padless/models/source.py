"""A model for a task: by name, folder or preset, or as an adapter on one of those."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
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
from padless.errors import UserError, cause, naming, warn
from padless.files import hub
from padless.models.config_overrides import parse_overrides
from padless.models.devices import DTYPES
from padless.models.heads import Head, apply_settings
from padless.models.kinds import SEQUENCE_CLASSIFIERS, TOKEN_CLASSIFIERS, ModelKind, kind_of, kinds_with_head
from padless.models.loaded import LoadedModel
from padless.models.saved_adapters import SavedAdapter, read_adapter

PRESETS = {file.parent.name: file.parent for file in sorted(Path(__file__).parent.glob("presets/*/config.json"))}
_SAMPLE_BYTES = 2**20
_SAMPLES_PER_FILE = 8
_VOCAB_SIZE_KEYS = ("vocab_size", "decoder_vocab_size")


@dataclass(frozen=True)
class ModelSource:
    """What can be known of a model without loading its weights."""

    options: ModelOptions
    kind: ModelKind
    folder: Path
    config: PreTrainedConfig
    config_json: dict[str, Any]  # As written, with keys that transformers would drop or rename.
    added_ids: Sequence[int] = ()  # Of the run's tokens that the model's own tokenizer lacks.
    stored_rows: int | None = None  # The embedding's rows in its files, if `config` has been resized.
    adapter: SavedAdapter | None = None
    base: "ModelSource | None" = None  # The model under that adapter.
    loaded: LoadedModel | None = None  # The weights, where they are in memory. `folder` then holds only small files.
    head: Head | None = None  # The classifier's head of this kind that its weights hold.
    head_settings: dict[str, Any] = field(default_factory=dict)  # What `config` has of a head, and `config_json` not.
    teacher: "ModelSource | None" = None  # A frozen model that runs beside it.

    @property
    def origin(self) -> "ModelSource":
        """The source whose files hold the weights: an adapter's base, or else this one."""
        return self.base or self

    def folder_with(self, *patterns: str) -> Path:
        """Return the folder from which such files are taken: an adapter's own if it has any, else its base's."""
        has_own = any(file.is_file() for pattern in patterns for file in self.folder.glob(pattern))
        return self.folder if has_own else self.origin.folder

    @property
    def is_local(self) -> bool:
        return bool(self.loaded) or self.folder in PRESETS.values() or Path(self.options.name).expanduser().exists()

    @property
    def revision(self) -> str | None:
        """The commit of a model on the Hub, or None for a local one."""
        return None if self.is_local else self.folder.name

    @property
    def address(self) -> str:
        """A name by which the model is found from any working folder."""
        path = Path(self.options.name).expanduser()
        return str(path.absolute()) if path.exists() else self.options.name

    @property
    def precision(self) -> Precision:
        """The precision of the stored weights, as the config states it."""
        if self.options.from_scratch:
            return "fp32"
        stated = self.config.dtype or self.config.get_text_config().dtype
        return next((name for name, dtype in DTYPES.items() if dtype == stated), "fp32")

    @property
    def four_bit(self) -> dict[str, Any] | None:
        """The `quantization_config` of stored weights that are in bitsandbytes' 4 bits, or else None."""
        quantization = self.config_json.get("quantization_config") or {}
        is_stored = not (self.loaded or self.options.from_scratch or self.options.weights)
        return quantization if is_stored and quantization.get("load_in_4bit") else None

    def digest(self) -> str:
        """Return a hash of the config and the weights: of their Hub revision or, for speed, samples of each file."""
        if self.loaded:
            return self.loaded.digest
        digest = hashlib.sha256(json.dumps(self.config_json, sort_keys=True).encode())
        files = []
        if self.adapter:
            digest.update(json.dumps([self.origin.digest(), self.adapter.settings], sort_keys=True).encode())
            files = [self.adapter.weights_file]
        elif self.options.weights:
            files = [Path(self.options.weights).expanduser()]
        elif not self.options.from_scratch:
            if self.is_local:
                files = _weight_files(self.folder)
            else:
                digest.update(self.folder.name.encode())
        for file in files:
            with file.open("rb") as stream:
                for sample in range(_SAMPLES_PER_FILE):
                    stream.seek(file.stat().st_size * sample // _SAMPLES_PER_FILE)
                    digest.update(stream.read(_SAMPLE_BYTES))
        return digest.hexdigest()

    @property
    def has_new_head(self) -> bool:
        """Whether it is a classifier whose last layer starts from random weights."""
        return not self.kind.has_vocabulary_head and not Head.of(self.config).continues(self.head)

    def with_head_settings(self, settings: dict[str, Any]) -> "ModelSource":
        """Return this source with these entries in its config. Its digest stays the same."""
        config = copy.deepcopy(self.config)
        apply_settings(config, settings)
        return replace(self, config=config, head_settings=self.head_settings | settings)

    def fitted(self, tokenizer: Tokenizer, *, may_grow: bool) -> "ModelSource":
        """Return this source with an embedding row for each of the tokenizer's ids.

        A trained model grows only for an extension of its own tokenizer.
        """
        rows = self.config.get_text_config().vocab_size
        vocabulary = tokenizer.vocabulary
        model_vocabulary = self._own_vocabulary(tokenizer)
        num_moved = sum(vocabulary.get(token) != token_id for token, token_id in model_vocabulary.items())
        if num_moved:
            warn(f"{tokenizer.name} lacks, or gives other ids to, {num_moved:,} of the model's own tokens.")

        rowless = {token for token, token_id in vocabulary.items() if token_id >= rows}
        rowless_regular = rowless - tokenizer.hf_tokenizer.get_added_vocab().keys()
        is_extension = not num_moved and rowless_regular.isdisjoint(model_vocabulary)
        if rowless and self.loaded:
            raise UserError(
                f"The tokenizer has {tokenizer.size} ids, but the embedding of {self.options.name} has {rows} rows. "
                f"Call model.resize_token_embeddings({tokenizer.size}) first, or give the model's own tokenizer."
            )
        if rowless and not (may_grow and (self.options.from_scratch or is_extension)):
            raise UserError(
                f"{tokenizer.name}: the tokenizer has {tokenizer.size} ids, but the embedding of {self.options.name} "
                f"has {rows} rows. Use the model's own tokenizer, which `train` can extend with --add-tokens."
            )

        added_ids = []
        if not num_moved:
            added_tokens = rowless | (vocabulary.keys() - model_vocabulary.keys())
            added_ids = sorted(vocabulary[token] for token in added_tokens)
        return replace(self.grown(tokenizer.size), added_ids=added_ids)

    def _own_vocabulary(self, tokenizer: Tokenizer) -> Mapping[str, int]:
        """Return the vocabulary that the model was trained with. Where none is known, that is `tokenizer`'s."""
        if not self.options.from_scratch and (self.options.tokenizer or tokenizer.is_extended):
            with suppress(UserError):  # The model may have no tokenizer of its own.
                return load_tokenizer(str(self.folder_with(*hub.TOKENIZER_FILES))).vocabulary
        return tokenizer.vocabulary

    def grown(self, size: int) -> "ModelSource":
        """Return this source with at least `size` rows in its embedding and its head."""
        return self.resized(max(size, self.config.get_text_config().vocab_size))

    def resized(self, size: int) -> "ModelSource":
        """Return this source with exactly `size` rows in its embedding and its head."""
        rows = self.config.get_text_config().vocab_size
        if size == rows:
            return self
        config_json = copy.deepcopy(self.config_json)
        for section in (config_json, config_json.get("text_config", {})):
            section |= {key: size for key in _VOCAB_SIZE_KEYS if section.get(key) == rows}
        config_json.get("text_config", config_json)["vocab_size"] = size
        config = with_rows(self.config, size)
        return replace(self, config=config, config_json=config_json, stored_rows=self.stored_rows or rows)


def with_rows(config: PreTrainedConfig, rows: int) -> PreTrainedConfig:
    """Return a copy of the config for an embedding with this many rows."""
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    old_rows = text_config.vocab_size
    for key in _VOCAB_SIZE_KEYS:
        if getattr(text_config, key, None) == old_rows:
            setattr(text_config, key, rows)
    return config


def is_preset(name: str) -> bool:
    """Return whether `name` means a bundled config. A model's folder of the same name comes first."""
    return name in PRESETS and not Path(name, "config.json").exists()


def open_source(options: ModelOptions, kinds: Sequence[ModelKind]) -> ModelSource:
    """Open the model that `options` name, or the adapter on its base, as the first of these kinds that suits it.

    Given no kinds, it has the head with which it was saved.
    """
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
    head = None if kind.has_vocabulary_head else Head.of(config)
    base = ModelSource(options, kind, folder, config, config_json, loaded=loaded, head=head)
    if adapter_folder is None:
        return base
    return replace(base, adapter=read_adapter(options.name, adapter_folder), base=base)


def _open_adapter(options: ModelOptions, kinds: Sequence[ModelKind], folder: Path) -> ModelSource:
    if options.from_scratch:
        raise UserError(f"{options.name}: is an adapter, which needs its base's weights. Leave out --from-scratch.")
    adapter = read_adapter(options.name, folder)
    if not kinds and adapter.head_settings:
        is_of_tokens = adapter.settings.get("task_type") == TOKEN_CLASSIFIERS[0].peft_task_type
        kinds = TOKEN_CLASSIFIERS if is_of_tokens else SEQUENCE_CLASSIFIERS
    has_tokenizer = bool(hub.read_files(folder, hub.TOKENIZER_FILES))
    name, revision = _find_base(adapter, folder)
    base_options = replace(
        options,
        name=name,
        revision=revision,
        tokenizer=options.tokenizer or (str(folder) if has_tokenizer else None),
        config=(*adapter.base_options.get("config", ()), *(options.config or ())) or None,
        weights=options.weights or adapter.base_options.get("weights"),
    )
    with naming(f"{options.name}: its base, which base_model_name_or_path names in {hub.ADAPTER_CONFIG}"):
        base = _open_model(base_options, kinds)
    source = replace(base, options=options, folder=folder, adapter=adapter, base=base)
    if not adapter.head_settings:
        return source
    if adapter.settings.get("task_type") != base.kind.peft_task_type:
        raise base.kind.mismatch(options.name, f"it is an adapter for {adapter.settings.get('task_type')}")
    source = source.with_head_settings(adapter.head_settings)
    return replace(source, head=Head.of(source.config))


def _find_base(adapter: SavedAdapter, folder: Path) -> tuple[str, str | None]:
    """Return the name and revision of an adapter's base. Weights beside it come last: they may be its own merge."""
    name = str(adapter.settings.get("base_model_name_or_path") or "")
    revision = adapter.settings.get("revision")
    is_local = Path(adapter.name).expanduser().exists()
    has_weights = is_local and (folder / "config.json").is_file() and _weight_files(folder)
    if has_weights and not _model_exists(name, revision):
        warn(
            f"{adapter.name}: the adapter's base ({name or 'unnamed'}) was not found, so it is put on the weights "
            f"beside it. If those are its merge, it is applied twice: move {hub.ADAPTER_CONFIG} away."
        )
        return str(folder), None
    if not name:
        raise UserError(f"{folder / hub.ADAPTER_CONFIG}: names no base. Set its base_model_name_or_path.")
    return name, revision


def _model_exists(name: str, revision: str | None) -> bool:
    try:
        return bool(name) and (is_preset(name) or (hub.locate(name, revision) / "config.json").is_file())
    except UserError:
        return False


def _weight_files(folder: Path) -> list[Path]:
    files = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    return sorted(file for file in files if file.name not in hub.ADAPTER_WEIGHTS)


def _open_model(options: ModelOptions, kinds: Sequence[ModelKind]) -> ModelSource:
    path = Path(options.name).expanduser()
    overrides = {}
    if is_preset(options.name):
        path = PRESETS[options.name]
        options = replace(options, from_scratch=not options.weights)
        if options.tokenizer:
            tokenizer = load_tokenizer(options.tokenizer, trust_remote_code=options.trust_remote_code)
            overrides = _preset_overrides(path, tokenizer)
    if path.suffix == ".ckpt":
        raise UserError(f"{path}: holds weights alone. Give it to --weights, and --model a preset such as bert-base.")

    folder = hub.locate(str(path) if path.exists() else options.name, options.revision)
    file = path if path.is_file() else folder / "config.json"
    if not file.is_file():
        raise UserError(f"{options.name}: holds no config.json. {_remedy_without_config(path, folder)}")
    try:
        config, config_json = _read_config(file, options, overrides, of_preset=folder in PRESETS.values())
    except UserError:
        raise
    except Exception as error:  # Config classes validate with exceptions of their own.
        raise UserError(
            f"{options.name}: the config does not load ({cause(error)}). Mend it, upgrade transformers or, "
            "if the model comes with code that you trust, pass --trust-remote-code."
        ) from None
    saved_kinds = kinds_with_head(config.architectures or ())
    kind = _kind_for(config, kinds or saved_kinds, options.name, folder)
    has_head = not kind.has_vocabulary_head and kind in saved_kinds
    head = Head.of(config) if has_head and not options.from_scratch else None
    return ModelSource(options, kind, folder, config, config_json, head=head)


def _remedy_without_config(path: Path, folder: Path) -> str:
    if (folder / "checkpoint.json").exists():
        return "It is a checkpoint: make a model of it with `padless export`, or fork with --from-checkpoint."
    if (folder / "model").is_dir():
        return f"Did you mean {path / 'model'}?"
    return "Give --model a model's folder."


def _read_config(
    file: Path, options: ModelOptions, overrides: dict[str, Any], *, of_preset: bool
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """Return the config and its JSON, with the `overrides` and then those of --model-config applied."""
    config_json = json.loads(file.read_bytes())
    _register_bundled_model(config_json)
    config = AutoConfig.from_pretrained(file, trust_remote_code=options.trust_remote_code)
    overrides = overrides | parse_overrides(options.config or (), config)
    if not overrides:
        return config, config_json
    config_json |= overrides
    config_class = type(config)
    if of_preset and config_json.get("normalize_before"):  # Marian has no pre-norm.
        config_class = transformers.PegasusConfig
        config_json["model_type"] = "pegasus"
    return config_class.from_dict({**config_json, "_name_or_path": config._name_or_path}), config_json


def _preset_overrides(folder: Path, tokenizer: Tokenizer) -> dict[str, Any]:
    """Return the entries of a preset's config that follow from the tokenizer."""
    pad_id = tokenizer.hf_tokenizer.pad_token_id
    overrides = {"vocab_size": tokenizer.size, "pad_token_id": pad_id}
    if "decoder_layers" in json.loads((folder / "config.json").read_bytes()):
        overrides |= {"decoder_start_token_id": pad_id, "eos_token_id": tokenizer.hf_tokenizer.eos_token_id}
    return overrides


def _kind_for(config: PreTrainedConfig, kinds: Sequence[ModelKind], name: str, folder: Path) -> ModelKind:
    for kind in kinds:
        if kind.auto_class(config) is None:
            continue
        if folder in PRESETS.values() and not kind.has_presets:
            raise kind.mismatch(name, "it is a preset for masked training")
        return kind
    is_decoder = getattr(config, "is_decoder", False)
    raise kinds[0].mismatch(name, "its config has is_decoder" if is_decoder else f"it is a {config.model_type} model")


def _register_bundled_model(config_json: dict[str, Any]) -> None:
    """Register NEZHA with transformers, so that padless runs its own copy of the code and never the folder's."""
    if config_json.get("model_type") == "nezha_learned":
        from padless.models.presets.nezha.modeling_nezha import NezhaConfig, NezhaForMaskedLM

        AutoConfig.register(NezhaConfig.model_type, NezhaConfig, exist_ok=True)
        AutoModelForMaskedLM.register(NezhaConfig, NezhaForMaskedLM, exist_ok=True)


def rope_barrier(config: PreTrainedConfig) -> int | None:
    """Return the length above which one sequence makes LongRoPE switch frequencies for its whole batch, or None."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in (rope, *by_layer_type):
        if parameters.get("rope_type") == "longrope":
            return parameters["original_max_position_embeddings"]
    return None
