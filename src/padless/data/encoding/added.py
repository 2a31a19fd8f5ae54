"""Tokens added to a tokenizer."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken

from padless.errors import UserError, warn


def with_tokens(
    name: str, stock: Any, files: dict[str, bytes], tokens: Sequence[str], written: str
) -> dict[str, bytes]:
    """Add them to `stock`, and return its files with them. Those that occur in the `written` text are special.

    The files are edited in place of being saved anew, which would name classes that only transformers 5 has.
    """
    if not hasattr(stock, "backend_tokenizer"):
        raise UserError(f"{name}: a {type(stock).__name__} takes no new tokens. Leave out --add-tokens.")
    vocabulary = stock.get_vocab()
    if known := [token for token in tokens if token in vocabulary]:
        warn(f"--add-tokens: {name} already has {' '.join(known)}.")
    for token in (token for token in dict.fromkeys(tokens) if token not in vocabulary):
        if token in written and re.fullmatch(r"[\w\s]+", token):
            raise UserError(
                f"--add-tokens {token}: occurs in the chat template's code, which would make it a control token. "
                "Leave it out, or write it as a marker such as <word>."
            )
        stock.add_tokens([AddedToken(token, normalized=False, special=token in written)])
        # A byte-level decoder takes each letter of Latin-1, in an added token too, for a byte.
        if "\ufffd" in (decoded := stock.decode([stock.convert_tokens_to_ids(token)])) and "\ufffd" not in token:
            raise UserError(f"--add-tokens {token}: {name} would write it as {decoded}. Leave it out, or respell it.")
    state = json.loads(stock.backend_tokenizer.to_str())
    added = state["added_tokens"]
    documents = {"tokenizer.json": json.loads(files.get("tokenizer.json", b"{}")) or state}
    documents["tokenizer.json"]["added_tokens"] = added
    if "added_tokens_decoder" in (settings := json.loads(files.get("tokenizer_config.json", b"{}"))):
        by_id = {str(token["id"]): {key: value for key, value in token.items() if key != "id"} for token in added}
        documents["tokenizer_config.json"] = settings | {"added_tokens_decoder": by_id}
    if "added_tokens.json" in files:
        documents["added_tokens.json"] = {token["content"]: token["id"] for token in added}
    return files | {file: json.dumps(content, ensure_ascii=False).encode() for file, content in documents.items()}
