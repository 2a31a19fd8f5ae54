"""The small files of a model, from a folder or from the Hugging Face Hub."""

from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download

from padless.errors import UserError, cause

TOKENIZER_FILES = (
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "*.model",
    "*.spm",
    "target_vocab.json",
    "*.tiktoken",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "tokenization_*.py",
)
# What a model needs beside its config, weights and tokenizer: an image processor's settings, or code of its own.
COMPANION_FILES = ("*processor_config.json", "configuration_*.py", "modeling_*.py", "*processing_*.py")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_BASE = "adapter_base.json"  # Written by padless: how an adapter's base differed from its files.


@cache
def _download(name: str, revision: str | None) -> Path:
    patterns = ["config.json", "generation_config.json", *TOKENIZER_FILES, *COMPANION_FILES]
    patterns += [ADAPTER_CONFIG, ADAPTER_BASE, *ADAPTER_WEIGHTS]
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise UserError(
            f"{name}: no such folder, and no model of that name could be fetched from the Hugging Face Hub "
            f"({cause(error)}). Check the name; a gated model needs `hf auth login`."
        ) from None


def locate(name: str, revision: str | None = None) -> Path:
    """Return the folder that holds everything of a model but, perhaps, its weights. A file stands for its folder."""
    path = Path(name).expanduser()
    if path.exists():
        return path if path.is_dir() else path.parent
    return _download(name, revision)


def read_files(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    """Return the content of each file that matches a glob, by its path inside the folder."""
    files = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
