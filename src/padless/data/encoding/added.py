"""Tokens added to a tokenizer."""

import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenizers import AddedToken

from padless.data.encoding.pipeline import CONFIG, PIPELINE
from padless.errors import UserError, warn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def with_tokens(
    name: str,
    hf_tokenizer: "PreTrainedTokenizerBase",
    files: dict[str, bytes],
    tokens: Sequence[str],
    control_text: str,
) -> dict[str, bytes]:
    """Add the tokens to `hf_tokenizer`, and return its files with them. Those in `control_text` become special."""
    if not hasattr(hf_tokenizer, "backend_tokenizer"):
        raise UserError(f"{name}: a {type(hf_tokenizer).__name__} takes no new tokens. Leave out --add-tokens.")
    vocabulary = hf_tokenizer.get_vocab()
    known = [token for token in tokens if token in vocabulary]
    if known:
        warn(f"--add-tokens: {name} already has {' '.join(known)}.")
    for token in dict.fromkeys(tokens):
        if token not in vocabulary:
            _add_token(name, hf_tokenizer, token, special=token in control_text)
    return _updated_files(hf_tokenizer, files)


def _add_token(name: str, hf_tokenizer: "PreTrainedTokenizerBase", token: str, *, special: bool) -> None:
    if special and re.fullmatch(r"[\w\s]+", token):
        raise UserError(
            f"--add-tokens {token}: occurs in the chat template's code, which would make it a control token. "
            "Leave it out, or write it as a marker such as <word>."
        )
    hf_tokenizer.add_tokens([AddedToken(token, normalized=False, special=special)])
    # A byte-level decoder takes each letter of Latin-1, in an added token too, for a byte.
    decoded = hf_tokenizer.decode([hf_tokenizer.convert_tokens_to_ids(token)])
    if "\ufffd" in decoded and "\ufffd" not in token:
        raise UserError(f"--add-tokens {token}: {name} would write it as {decoded}. Leave it out, or respell it.")


def _updated_files(hf_tokenizer: "PreTrainedTokenizerBase", files: dict[str, bytes]) -> dict[str, bytes]:
    """Return the files edited to list its added tokens. Saving anew would name classes that only transformers 5 has."""
    state = json.loads(hf_tokenizer.backend_tokenizer.to_str())
    added = state["added_tokens"]
    pipeline = json.loads(files.get(PIPELINE, b"{}")) or state
    edited = {PIPELINE: pipeline | {"added_tokens": added}}
    config = json.loads(files.get(CONFIG, b"{}"))
    if "added_tokens_decoder" in config:
        by_id = {}
        for token in added:
            by_id[str(token["id"])] = {key: value for key, value in token.items() if key != "id"}
        edited[CONFIG] = config | {"added_tokens_decoder": by_id}
    if "added_tokens.json" in files:
        edited["added_tokens.json"] = {token["content"]: token["id"] for token in added}
    return files | {file: json.dumps(content, ensure_ascii=False).encode() for file, content in edited.items()}
