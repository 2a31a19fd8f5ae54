"""A tokenizer gives the ids of its tokenizer.json.

transformers 5 takes only the vocabulary from that file, and lets a class such as `GPT2Tokenizer` build the other steps
anew. transformers 4, and the tools that are built on the tokenizers library, read the whole file.
"""

import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import tokenizers

from padless.errors import warn
from padless.files import hub

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

PIPELINE = "tokenizer.json"
CONFIG = "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"  # It reads the file as it is, in transformers 4 and 5.


def follow_pipeline(hf_tokenizer: "PreTrainedTokenizerBase", files: dict[str, bytes]) -> dict[str, bytes]:
    """Give the tokenizer the steps of its tokenizer.json, and return files from which transformers loads it so."""
    if PIPELINE not in files or not hasattr(hf_tokenizer, "backend_tokenizer"):
        return files
    if class_name(hf_tokenizer) == GENERIC_CLASS:
        return _with_generic_class(hf_tokenizer, files)
    saved = tokenizers.Tokenizer.from_buffer(files[PIPELINE])
    backend = hf_tokenizer.backend_tokenizer
    if writes_languages(hf_tokenizer):  # Only its class can frame a text with a language's code, so the class stays.
        _copy_steps(saved, backend)
        return files
    if _steps(saved) == _steps(backend):
        return files
    _copy_steps(saved, backend)
    backend.post_processor = saved.post_processor
    return _with_generic_class(hf_tokenizer, files)


def class_name(hf_tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return the name of the tokenizer's class, as transformers 4 knows it too."""
    name = type(hf_tokenizer).__name__
    return GENERIC_CLASS if name == "TokenizersBackend" else name


def with_config(files: dict[str, bytes], **settings: object) -> dict[str, bytes]:
    """Return the files with these entries in tokenizer_config.json, or byte for byte if it has them already."""
    config = json.loads(files.get(CONFIG, b"{}"))
    if config | settings == config:
        return files
    return files | {CONFIG: json.dumps(config | settings, indent=2).encode()}


def note_forced_class(files: dict[str, bytes]) -> None:
    """Warn if `AutoTokenizer` would give other ids from a model's `files`, because its config forces a class."""
    from transformers import AutoTokenizer

    config = json.loads(files.get(CONFIG, b"{}"))
    if config.get("tokenizer_class") != GENERIC_CLASS or "auto_map" in config or PIPELINE not in files:
        return
    with tempfile.TemporaryDirectory() as folder:
        hub.write_files(Path(folder), files)
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if class_name(loaded) == GENERIC_CLASS:
        return
    if _steps(loaded.backend_tokenizer) != _steps(tokenizers.Tokenizer.from_buffer(files[PIPELINE])):
        warn(
            f"for this architecture, transformers 5's AutoTokenizer builds a {class_name(loaded)} whatever is saved, "
            "and that splits text otherwise than this tokenizer. Load the result's tokenizer with "
            f"{GENERIC_CLASS}.from_pretrained."
        )


def _steps(backend: tokenizers.Tokenizer) -> list[object]:
    """Return all that decides the ids of a text or a pair of texts, but for the vocabulary."""
    state = json.loads(backend.to_str())
    # A setting that is off may be null, false or empty.
    model = {key: value for key, value in state["model"].items() if value and key not in ("vocab", "merges")}
    frames = [backend.encode("a").ids, backend.encode("a", "a").ids]
    return [state["normalizer"], state["pre_tokenizer"], model, frames]


def _copy_steps(source: tokenizers.Tokenizer, target: tokenizers.Tokenizer) -> None:
    target.normalizer = source.normalizer
    target.pre_tokenizer = source.pre_tokenizer
    target.model = source.model
    target.decoder = source.decoder


def _with_generic_class(hf_tokenizer: "PreTrainedTokenizerBase", files: dict[str, bytes]) -> dict[str, bytes]:
    """Return the files under the generic class, with a config that states what another class would have implied."""
    config = json.loads(files.get(CONFIG, b"{}"))
    settings: dict[str, object] = {"tokenizer_class": GENERIC_CLASS}
    if config.get("tokenizer_class") != GENERIC_CLASS:
        implied = {**hf_tokenizer.special_tokens_map, "model_input_names": hf_tokenizer.model_input_names}
        implied["padding_side"] = hf_tokenizer.padding_side
        settings |= {key: value for key, value in implied.items() if not config.get(key)}
        settings["additional_special_tokens"] = [str(token) for token in hf_tokenizer.extra_special_tokens]
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 fails on a list under this name.
        settings["additional_special_tokens"] = config["extra_special_tokens"]
        settings["extra_special_tokens"] = {}
    # transformers 4 sets the pre-tokenizer's from the config, where it is false unless stated.
    prefix_space = getattr(hf_tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", False)
    if prefix_space != bool(config.get("add_prefix_space")):
        settings["add_prefix_space"] = prefix_space
    return with_config(files, **settings)


def writes_languages(hf_tokenizer: "PreTrainedTokenizerBase") -> bool:
    """Return whether it frames a text with a language's code, as NLLB's and mBART's do."""
    return hasattr(hf_tokenizer, "set_tgt_lang_special_tokens")
