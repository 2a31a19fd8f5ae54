"""What masked training needs to know of a tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from padless.data.encoding.tokenizer import Rules, Tokenizer
from padless.errors import UserError


@dataclass(frozen=True)
class MaskTokens:
    mask: int
    special: list[int]  # Rising. Never masked, and never put in a masked token's place.
    vocab_size: int
    separators: int  # Between the two parts of a pair: one in BERT, two in RoBERTa.

    def to_json(self) -> dict[str, Any]:
        return {"mask": self.mask, "special": self.special, "size": self.vocab_size, "separators": self.separators}

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "MaskTokens":
        return MaskTokens(stored["mask"], stored["special"], stored["size"], stored["separators"])


@dataclass(frozen=True)
class MaskedRules(Rules):
    masks: MaskTokens

    def split_settings(self) -> dict[str, Any]:
        return self.masks.to_json()


def masked_rules(tokenizer: Tokenizer, document_end: str | None) -> MaskedRules:
    """Return rules by which a sequence is framed as the tokenizer frames a text."""
    rules = tokenizer.rules(document_end)
    hf_tokenizer = tokenizer.hf_tokenizer
    if hf_tokenizer.mask_token_id is None:
        raise UserError(
            f"{tokenizer.name}: the tokenizer has no mask token, which --task masked needs. Give --tokenizer an "
            "encoder's, or make one with `padless tokenizer train --kind wordpiece`."
        )
    text = hf_tokenizer("a", return_special_tokens_mask=True)
    if text.special_tokens_mask[:1] == text.special_tokens_mask[-1:] == [1]:
        start, end = text.input_ids[0], text.input_ids[-1]
    else:
        start, end = hf_tokenizer.cls_token_id, hf_tokenizer.sep_token_id
    if start is None or end is None:
        raise UserError(f"{tokenizer.name}: the tokenizer has no tokens such as [CLS] and [SEP]. Give one that has.")
    added = [number for number, token in hf_tokenizer.added_tokens_decoder.items() if token.special]
    pair = hf_tokenizer("a", "a", return_special_tokens_mask=True)
    masks = MaskTokens(
        mask=hf_tokenizer.mask_token_id,
        special=sorted({start, end, *hf_tokenizer.all_special_ids, *added}),
        vocab_size=tokenizer.size,
        separators=max(1, sum(pair.special_tokens_mask) - 2),
    )
    end = rules.end if document_end else end
    return MaskedRules(rules.backend, rules.special_tokens, rules.templates, rules.has_template, start, end, masks)
