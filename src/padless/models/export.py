"""The trained model as a transformers folder that differs from its source in the weights and how it is to be run."""

import copy
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedModel

from padless.config.options import Precision
from padless.data.encoding.pipeline import note_forced_class, with_config
from padless.data.encoding.tokenizer import Tokenizer
from padless.files import hub
from padless.files.atomic import staged_folder
from padless.models.decoding import GENERATION_CONFIG, stops_in
from padless.models.devices import DTYPES
from padless.models.encoders import drop_blank_pair_head
from padless.models.heads import output_layer
from padless.models.source import ModelSource
from padless.models.weight_files import ignored_tensors, write_weights

if TYPE_CHECKING:
    from peft import PeftModel

CARD = "README.md"


@dataclass(frozen=True)
class Export:
    """Everything but the weights, gathered before the first step so that nothing in it can fail after the last."""

    dtype: Precision
    files: dict[str, bytes]
    source: ModelSource | None = None  # Whose files may hold weights that the model does not load.

    def in_precision(self, dtype: Precision) -> "Export":
        """Return this export for weights saved in `dtype`."""
        config = _servable(json.loads(self.files["config.json"]), str(DTYPES[dtype]).removeprefix("torch."))
        return replace(self, dtype=dtype, files=self.files | {"config.json": _json_bytes(config)})

    def save(self, model: PreTrainedModel, folder: Path) -> None:
        """Write the model's folder. Its weights may be lazy: only those of one file are held at a time."""
        # transformers refuses to save some generation configs that it loads, so it is given a blank one.
        model.generation_config = GenerationConfig()
        drop_blank_pair_head(model)
        files = {name: content for name, content in self.files.items() if name != hub.ADAPTER_BASE}
        config = json.loads(files["config.json"])
        # Merging an adapter may have untied them. PEFT also says so of a head that is tied to a decoder's own table.
        head = output_layer(model).weight
        is_shared = sum(weight is head for _, weight in model.named_parameters(remove_duplicate=False)) > 1
        if getattr(model.config, "tie_word_embeddings", None) is False and not is_shared:
            files["config.json"] = _json_bytes(config | {"tie_word_embeddings": False})
        with staged_folder(folder) as staging:
            write_weights(model, self.dtype, staging, ignored_tensors(self.source, model) if self.source else {})
            hub.write_files(staging, files)

    def save_adapter(self, peft_model: "PeftModel", folder: Path) -> None:
        """Write the adapter's folder, with the tokenizer, by which PEFT's auto classes tell that the base must grow."""
        with staged_folder(folder) as staging:
            peft_model.save_pretrained(staging, save_embedding_layers=False)
            hub.write_files(staging, {name: content for name, content in self.files.items() if name != "config.json"})

    def with_card(self, text: str) -> "Export":
        """Return this export with `text` at the end of its model card."""
        return replace(self, files=self.files | {CARD: self.files.get(CARD, b"") + text.encode()})


def plan_export(
    source: ModelSource,
    model: PreTrainedModel,
    tokenizer: Tokenizer,
    stop_ids: list[int],
    dtype: Precision,
    generation: dict[str, Any],
) -> Export:
    """Gather the files beside the weights of a model that ends on `stop_ids`, and has this generation config."""
    documents = {"config.json": _exported_config(source, model, tokenizer, stop_ids)}
    if model.can_generate():
        documents[GENERATION_CONFIG] = generation
    base = source.origin.options
    if base.config or base.weights or source.head_settings:
        weights = base.weights and str(Path(base.weights).expanduser().absolute())
        documents[hub.ADAPTER_BASE] = {"config": base.config or (), "weights": weights}
    if source.head_settings:
        documents[hub.ADAPTER_BASE]["head"] = source.head_settings
    files = hub.read_files(source.origin.folder, hub.COMPANION_FILES)
    files |= tokenizer.standalone_files()  # An adapter has no config.json to tell the tokenizer's class.
    files |= {name: _json_bytes(document) for name, document in documents.items()}
    pad_id = source.head_settings.get("pad_token_id")
    if pad_id is not None and tokenizer.hf_tokenizer.pad_token is None:  # Or a pipeline could not make batches.
        pad_token = tokenizer.hf_tokenizer.convert_ids_to_tokens(pad_id)
        files = with_config(files, pad_token=pad_token)
    note_forced_class(files)
    return Export(dtype, files, source).in_precision(dtype)


def _exported_config(
    source: ModelSource, model: PreTrainedModel, tokenizer: Tokenizer, stop_ids: list[int]
) -> dict[str, Any]:
    config = copy.deepcopy(source.config_json)
    config.pop("quantization_config", None)
    for name, value in source.head_settings.items():
        section = config.get("text_config", config) if name == "pad_token_id" else config
        section[name] = value
    if source.head_settings:  # Either would outvote `id2label`.
        config.pop("num_labels", None)
        config.pop("_num_labels", None)
    is_masked_with_pairs = source.config.architectures == ["BertForPreTraining"] and source.kind.has_vocabulary_head
    if not is_masked_with_pairs:
        config["architectures"] = [type(model).__name__]
    if source.kind.writes_text and tokenizer.hf_tokenizer.eos_token_id in stop_ids:
        _set_eos(config, tokenizer.hf_tokenizer.eos_token_id)
    return config


def _set_eos(config: dict[str, Any], eos_id: int) -> None:
    """Make `eos_id` the config's stop. Where it holds a list of stops, the others stay."""
    for section in (config, config.get("text_config", {})):
        stops = stops_in(section)
        if eos_id not in stops and (stops or section is config):
            section["eos_token_id"] = [eos_id, *stops] if len(stops) > 1 else eos_id


def _json_bytes(document: dict[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def _servable(config: dict[str, Any], dtype: str, *, is_root: bool = True) -> dict[str, Any]:
    """Return the config in the saved precision, with the keys that transformers 4 reads where it has only 5's."""
    config = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            config[key] = _servable(value, dtype, is_root=False)
    if is_root or "dtype" in config or "torch_dtype" in config:
        config |= {"dtype": dtype, "torch_dtype": dtype}
    extended = dict(config)
    for key, value in _legacy_rope_keys(config.get("rope_parameters") or {}).items():
        if value is not None:
            extended.setdefault(key, value)
    return extended if _has_same_rope(config, extended) else config


def _legacy_rope_keys(rope: dict[str, Any]) -> dict[str, Any]:
    """Return `rope_parameters` as the entries of a transformers 4 config. Those that it does not set are None."""
    legacy = {}
    if "sliding_attention" in rope:
        legacy["rope_local_base_freq"] = (rope["sliding_attention"] or {}).get("rope_theta")
    rope = rope.get("full_attention", rope) or {}  # Layers without rotary positions have none.
    legacy["rope_theta"] = rope.get("rope_theta")
    legacy["partial_rotary_factor"] = rope.get("partial_rotary_factor")
    if rope.get("rope_type", "default") != "default":
        legacy["rope_scaling"] = {key: value for key, value in rope.items() if key not in legacy}
    return legacy


def _has_same_rope(config: dict[str, Any], extended: dict[str, Any]) -> bool:
    """Return whether transformers reads both alike. Where layers differ, it may take a legacy key for all of them."""
    if extended == config or config.get("model_type", "") not in CONFIG_MAPPING:
        return True
    config_class = CONFIG_MAPPING[config["model_type"]]
    try:
        original_rope = config_class.from_dict(copy.deepcopy(config)).rope_parameters
        extended_rope = config_class.from_dict(copy.deepcopy(extended)).rope_parameters
    except Exception:  # Config classes validate with exceptions of their own.
        return False
    return original_rope == extended_rope
