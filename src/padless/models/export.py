"""The trained model as a stock folder that differs from its source in the weights and the stop tokens alone."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, GenerationConfig

from padless.config.options import Precision
from padless.encoding.sides import Side
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError
from padless.files import hub
from padless.files.atomic import staged_folder
from padless.models.devices import DTYPES
from padless.models.encoders import drop_blank_pair_head
from padless.models.layers import decoder_start
from padless.models.source import Source

CARD = "README.md"


@dataclass(frozen=True)
class Export:
    """Everything but the weights, gathered before the first step so that nothing in it can fail after the last."""

    dtype: Precision
    files: dict[str, bytes]

    def in_precision(self, dtype: Precision) -> "Export":
        config = _servable(json.loads(self.files["config.json"]), str(DTYPES[dtype]).removeprefix("torch."))
        return Export(dtype, self.files | {"config.json": _encoded(config)})

    def save(self, model: Any, folder: Path) -> None:
        """Leaves `model` in the saved precision."""
        # transformers refuses to save some generation configs that it loads, so it is given a blank one.
        model.generation_config = GenerationConfig()
        if not all(weight.isfinite().all() for weight in model.to(DTYPES[self.dtype]).parameters()):
            raise UserError(
                f"Some weights are not finite in {self.dtype}, so no model was saved. Try --save-dtype fp32."
            )
        drop_blank_pair_head(model)
        with staged_folder(folder) as staging:
            model.save_pretrained(staging)
            hub.write_files(staging, self.files)

    def save_adapter(self, adapted: Any, folder: Path) -> None:
        """With the tokenizer, by which PEFT's auto classes tell that the base must grow."""
        with staged_folder(folder) as staging:
            adapted.save_pretrained(staging, save_embedding_layers=False)
            hub.write_files(staging, {name: content for name, content in self.files.items() if name != "config.json"})

    def with_card(self, text: str) -> "Export":
        """With this at the end of its model card."""
        return Export(self.dtype, self.files | {CARD: self.files.get(CARD, b"") + text.encode()})


def plan_export(source: Source, model: Any, tokenizer: Tokenizer, stop_ids: list[int], dtype: Precision) -> Export:
    is_pretraining = source.config.architectures == ["BertForPreTraining"]  # The masked model and its pair head.
    config = {**source.config_json, **({} if is_pretraining else {"architectures": [type(model).__name__]})}
    config.pop("quantization_config", None)
    documents = {"config.json": config}
    if model.can_generate():
        documents["generation_config.json"] = _generation(source, stop_ids)
    if sides := tokenizer.rules().sides if tokenizer.task == "translation" else None:
        usual = {"decoder_start_token_id": decoder_start(model, sides[1].after), "max_length": 512}
        own = start_of_generation(source.config, tokenizer.stock, sides[1])
        documents["generation_config.json"] = usual | documents["generation_config.json"] | own
    files = hub.read_files(source.folder, hub.COMPANION_FILES)
    files |= tokenizer.standalone_files() if source.options.tokenizer else tokenizer.files
    return Export(dtype, files | {name: _encoded(text) for name, text in documents.items()}).in_precision(dtype)


def start_of_generation(config: Any, stock: Any, target: Side) -> dict[str, Any]:
    """mBART's decoder starts from the last token of a target's frame, and a language's code is given, not guessed."""
    found: dict[str, Any] = {"decoder_start_token_id": target.after[-1]} if config.model_type == "mbart" else {}
    found |= {"bad_words_ids": [[stock.pad_token_id]]} if stock.pad_token_id != stock.eos_token_id else {}
    return found | ({"forced_bos_token_id": target.before[0]} if target.before else {})


def _encoded(document: dict[str, Any]) -> bytes:
    return (json.dumps(document, indent=2) + "\n").encode()


def _servable(config: dict[str, Any], dtype: str, *, top: bool = True) -> dict[str, Any]:
    """The config in the saved precision, with the names that transformers 4 reads added where it has only 5's."""
    config = {
        key: _servable(value, dtype, top=False) if isinstance(value, dict) else value for key, value in config.items()
    }
    if top or {"dtype", "torch_dtype"} & config.keys():
        config |= {"dtype": dtype, "torch_dtype": dtype}
    rope = config.get("rope_parameters") or {}
    older = {}
    if "sliding_attention" in rope:
        older["rope_local_base_freq"] = (rope["sliding_attention"] or {}).get("rope_theta")
    rope = rope.get("full_attention", rope) or {}  # Layers without rotary positions have none.
    older |= {key: rope.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    if rope.get("rope_type", "default") != "default":
        older["rope_scaling"] = {key: value for key, value in rope.items() if key not in older}
    extended = config | {key: value for key, value in older.items() if value is not None and key not in config}
    return extended if _has_same_rope(config, extended) else config


def _has_same_rope(config: dict[str, Any], extended: dict[str, Any]) -> bool:
    """Whether transformers reads both alike. Where layers differ, it may take an older name for all of them."""
    if extended == config or config.get("model_type", "") not in CONFIG_MAPPING:
        return True
    kind = CONFIG_MAPPING[config["model_type"]]
    try:
        first, second = (kind.from_dict(copy.deepcopy(each)).rope_parameters for each in (config, extended))
    except Exception:  # Config classes validate with exceptions of their own.
        return False
    return first == second


def _generation(source: Source, stop_ids: list[int]) -> dict[str, Any]:
    file = source.folder / "generation_config.json"
    text = source.config.get_text_config()
    settings = {key: getattr(text, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    if file.is_file():
        try:
            settings = json.loads(file.read_bytes())
        except ValueError:
            raise UserError(f"{file}: is not JSON. Mend or delete it.") from None
    # A new model has learnt no other stop, and its config's may be an ordinary token of this tokenizer.
    known = None if source.options.from_scratch else settings.get("eos_token_id")
    stops = list(dict.fromkeys(stop_ids + ([known] if isinstance(known, int) else known or [])))
    settings["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    return {key: value for key, value in settings.items() if value is not None and key != "_from_model_config"}
