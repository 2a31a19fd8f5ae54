"""A model's tokenizer, its chat template, and the tokens that frame a document."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from padless.errors import UserError, cause, suggestion
from padless.files import hub
from padless.files.paths import read_text

_END_OF_TEXT = ("<|end_of_text|>", "<|endoftext|>")


@dataclass(frozen=True)
class Tokenizer:
    name: str
    stock: Any  # What `AutoTokenizer` gives.
    files: dict[str, bytes]  # As the source has them: saving through transformers rewrites some, and drops others.

    @property
    def size(self) -> int:
        """One more than the largest id. Ids may have gaps, so this can exceed the number of tokens."""
        return max(self.stock.get_vocab().values()) + 1

    def digests(self) -> dict[str, str]:
        rules = [self.stock.backend_tokenizer.to_str(), self.stock.special_tokens_map]
        parts = {"vocabulary": self.stock.get_vocab(), "tokenizer": rules, "chat template": self.stock.chat_template}
        return {
            name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest() for name, part in parts.items()
        }

    def document_start(self) -> int | None:
        """BOS, if `tokenizer(text)` adds one."""
        encoded = self.stock("a", return_special_tokens_mask=True)
        return encoded["input_ids"][0] if encoded["special_tokens_mask"][:1] == [1] else None

    def document_end(self, chosen: str | None) -> int:
        vocabulary = self.stock.get_vocab()
        if chosen is not None and chosen not in vocabulary:
            hint = suggestion(chosen, self.stock.get_added_vocab())
            raise UserError(f"--document-end {chosen} is not a token of {self.name}. Name one that is.{hint}")
        for token in (chosen, *_END_OF_TEXT, self.stock.eos_token):
            if token in vocabulary:
                return vocabulary[token]
        raise UserError(f"{self.name}: the tokenizer has no end-of-text token. Name one with --document-end.")


def load_tokenizer(name: str, *, chat_template: str | None = None, trust_remote_code: bool = False) -> Tokenizer:
    from transformers import AutoTokenizer  # Here, because it loads torch.

    folder = hub.locate(name)
    files = hub.read_files(folder, hub.TOKENIZER_FILES)
    remedy = "Give --tokenizer a model's name, or a folder with a tokenizer.json."
    if (path := Path(name).expanduser()).is_file() and path.name != "tokenizer.json":
        raise UserError(f"{name}: is a single file. {remedy}")
    if not files:
        raise UserError(f"{name}: holds no tokenizer. {remedy}")
    try:
        stock = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # tokenizers raises plain `Exception` on a damaged file.
        raise UserError(f"{name}: the tokenizer does not load ({cause(error)}). {remedy}") from None
    if not hasattr(stock, "backend_tokenizer"):
        raise UserError(f"{name}: {type(stock).__name__} is not built on the tokenizers library. {remedy}")
    if chat_template is not None:
        stock.chat_template = read_text(Path(chat_template).expanduser())
        settings = json.loads(files.get("tokenizer_config.json", b"{}")) | {"chat_template": stock.chat_template}
        files = {file: content for file, content in files.items() if "chat_template" not in file}
        files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
        files["chat_template.jinja"] = stock.chat_template.encode()
    return Tokenizer(name, stock, files)
