"""Text from a model, through the stock `generate`."""

from typing import Any

import torch

from padless.config.commands import GenerateConfig
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError


def complete(model: Any, tokenizer: Tokenizer, ids: list[int], config: GenerateConfig, positions: int | None) -> str:
    """What the model writes after `ids`, less its stop token."""
    if not ids:
        raise UserError("The prompt is empty. Give one with --prompt.")
    if positions and len(ids) >= positions:
        raise UserError(f"The prompt has {len(ids)} tokens, and the model {positions} positions. Shorten it.")
    room = min(config.max_new_tokens, positions - len(ids)) if positions else config.max_new_tokens
    sampling = {"do_sample": True, "temperature": config.temperature} if config.temperature else {"do_sample": False}
    prompt = torch.tensor([ids], device=model.device)
    torch.manual_seed(config.seed)
    written = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=room, **sampling)[
        0
    ].tolist()
    stops = model.generation_config.eos_token_id
    if written[-1] in (stops if isinstance(stops, list) else [stops]):
        written.pop()
    # Decoded with the prompt: alone, some tokenizers would drop the first word's space.
    whole, before = (tokenizer.stock.decode(part, skip_special_tokens=True) for part in (written, ids))
    return whole.removeprefix(before)
