"""A stock causal model, by name or folder."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from padless.config.options import ModelOptions
from padless.encoding.tokenizer import Tokenizer, load_tokenizer
from padless.errors import UserError, cause, warn
from padless.files import hub

_SAMPLE_BYTES = 2**20


@dataclass(frozen=True)
class Source:
    """What can be known of a model without loading its weights."""

    options: ModelOptions
    folder: Path
    config: Any
    config_json: dict[str, Any]  # As written, with keys that transformers would drop or rename.

    @property
    def positions(self) -> int | None:
        return positions_of(self.config)

    @property
    def is_local(self) -> bool:
        return Path(self.options.name).expanduser().exists()

    @property
    def revision(self) -> str | None:
        """The commit, of a model on the Hub."""
        return None if self.is_local else self.folder.name

    def digest(self) -> str:
        """Of the config and the weights: their revision on the Hub, or a sample of each file, as all would be slow."""
        found = hashlib.sha256(json.dumps(self.config_json, sort_keys=True).encode())
        if not self.options.from_scratch and not self.is_local:
            found.update(self.folder.name.encode())
        elif not self.options.from_scratch:
            for file in sorted([*self.folder.glob("*.safetensors"), *self.folder.glob("pytorch_model*.bin")]):
                with file.open("rb") as stream:
                    for eighth in range(8):
                        stream.seek(file.stat().st_size * eighth // 8)
                        found.update(stream.read(_SAMPLE_BYTES))
        return found.hexdigest()

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        rows = self.config.get_text_config().vocab_size
        if tokenizer.size > rows:
            raise UserError(
                f"{tokenizer.name}: the tokenizer has {tokenizer.size} ids, but the embedding of {self.options.name} "
                f"has {rows} rows. Use the model's own tokenizer, or resize the embedding (from scratch: vocab_size)."
            )
        if self.options.tokenizer and not self.options.from_scratch:
            with suppress(UserError):  # The model may have no tokenizer of its own.
                own, given = load_tokenizer(str(self.folder)).stock.get_vocab(), tokenizer.stock.get_vocab()
                if moved := sum(given.get(token) != number for token, number in own.items()):
                    warn(f"{tokenizer.name} lacks, or gives other ids to, {moved:,} of the model's own tokens.")


def open_source(options: ModelOptions) -> Source:
    folder, path = hub.locate(options.name, options.revision), Path(options.name).expanduser()
    file = path if path.is_file() else folder / "config.json"
    if not file.is_file():
        hint = f"Did you mean {path / 'model'}?" if (folder / "model").is_dir() else "Give --model a model's folder."
        if (folder / "checkpoint.json").exists():
            hint = "It is a checkpoint: make a model of it with `padless export`, or fork with --from-checkpoint."
        raise UserError(f"{options.name}: holds no config.json. {hint}")
    try:
        config = AutoConfig.from_pretrained(file, trust_remote_code=options.trust_remote_code)
    except Exception as error:  # Config classes validate with exceptions of their own.
        raise UserError(
            f"{options.name}: the config does not load ({cause(error)}). Mend it, upgrade transformers or, "
            "if the model comes with code that you trust, pass --trust-remote-code."
        ) from None
    if config.is_encoder_decoder or auto_class(config) is None:
        raise not_causal(options.name, f"it is a {config.model_type} model")
    return Source(options, folder, config, json.loads(file.read_bytes()))


def positions_of(config: Any) -> int | None:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit if limit and limit > 0 else None


def rope_barrier(config: Any) -> int | None:
    """LongRoPE switches its frequencies for a whole batch once any piece is longer than this."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(inner for inner in rope.values() if isinstance(inner, dict))]
    return next((k["original_max_position_embeddings"] for k in kinds if k.get("rope_type") == "longrope"), None)


def not_causal(name: str, evidence: str) -> UserError:
    return UserError(
        f"{name}: is not a causal language model ({evidence}). "
        "Give --model a decoder that predicts the next token, such as HuggingFaceTB/SmolLM2-135M."
    )


def auto_class(config: Any) -> Any:
    # A multimodal model is loaded whole, so that it is saved whole. Text alone gives its other parts no gradient.
    if config.get_text_config() is not config and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    known = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if known or "AutoModelForCausalLM" in getattr(config, "auto_map", {}) else None
