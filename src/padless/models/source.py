"""A stock causal model, by name or folder."""

import copy
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from padless.config.options import ModelOptions
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError, first_line
from padless.files import hub

_DROPOUT = re.compile(r"(dropout|dropout_rate|dropout_prob|dropout_p|pdrop)$")


@dataclass(frozen=True)
class Source:
    """What can be known of a model without loading its weights."""

    options: ModelOptions
    folder: Path
    config: Any
    config_json: dict[str, Any]  # As written, with keys that transformers would drop or rename.

    @property
    def positions(self) -> int | None:
        text = self.config.get_text_config()
        limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
        return limit if limit and limit > 0 else None

    @property
    def rope_barrier(self) -> int | None:
        """LongRoPE switches its frequencies for a whole batch once any piece is longer than this."""
        rope = getattr(self.config.get_text_config(), "rope_parameters", None) or {}
        kinds = [rope, *(inner for inner in rope.values() if isinstance(inner, dict))]
        return next((k["original_max_position_embeddings"] for k in kinds if k.get("rope_type") == "longrope"), None)

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        rows = self.config.get_text_config().vocab_size
        if tokenizer.size > rows:
            raise UserError(
                f"{tokenizer.name}: the tokenizer has {tokenizer.size} ids, but the embedding of {self.options.name} "
                f"has {rows} rows. Use the model's own tokenizer, or resize the embedding (from scratch: vocab_size)."
            )


def open_source(options: ModelOptions) -> Source:
    folder, path = hub.locate(options.name), Path(options.name).expanduser()
    file = path if path.is_file() else folder / "config.json"
    if not file.is_file():
        hint = f"Did you mean {path / 'model'}?" if (folder / "model").is_dir() else "Give --model a model's folder."
        raise UserError(f"{options.name}: holds no config.json. {hint}")
    try:
        config = AutoConfig.from_pretrained(file, trust_remote_code=options.trust_remote_code)
    except Exception as error:  # Config classes validate with exceptions of their own.
        raise UserError(
            f"{options.name}: the config does not load ({first_line(error)}). Mend it, upgrade transformers or, "
            "if the model comes with code that you trust, pass --trust-remote-code."
        ) from None
    if config.is_encoder_decoder or _auto_class(config) is None:
        raise not_causal(options.name, f"it is a {config.model_type} model")
    return Source(options, folder, config, json.loads(file.read_bytes()))


def not_causal(name: str, evidence: str) -> UserError:
    return UserError(
        f"{name}: is not a causal language model ({evidence}). "
        "Give --model a decoder that predicts the next token, such as HuggingFaceTB/SmolLM2-135M."
    )


def _auto_class(config: Any) -> Any:
    # A multimodal model is loaded whole, so that it is saved whole. Text alone gives its other parts no gradient.
    if config.get_text_config() is not config and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if known or "AutoModelForCausalLM" in getattr(config, "auto_map", {}) else None


def load_model(source: Source, device: torch.device, *, seed: int = 0, dropout: float | None = None) -> Any:
    """The stock model in fp32, whatever the source's precision."""
    options, config = source.options, copy.deepcopy(source.config)
    if dropout is not None:
        for part in (config, config.get_text_config()):
            for name, value in list(vars(part).items()):
                if _DROPOUT.search(name) and isinstance(value, int | float):
                    setattr(part, name, dropout)
    auto = _auto_class(config)
    settings = {"dtype": torch.float32, "trust_remote_code": options.trust_remote_code}
    torch.manual_seed(seed)  # New weights are drawn on the CPU, so that they are the same for every device.
    if options.from_scratch:
        return auto.from_config(config, **settings).to(device)

    where = source.folder if Path(options.name).expanduser().exists() else options.name
    try:
        model, report = auto.from_pretrained(where, config=config, output_loading_info=True, **settings)
    except Exception as error:  # safetensors has its own.
        raise UserError(
            f"{options.name}: the weights do not load ({first_line(error)}). "
            "Check the files or, to start from random weights, pass --from-scratch."
        ) from None
    if missing := sorted(report["missing_keys"]):
        raise not_causal(options.name, f"its weights lack {missing[0]}, which {type(model).__name__} needs")
    return model.to(device)
