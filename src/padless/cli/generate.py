"""`generate`: text from a model, through transformers' own `generate`."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationConfig

from padless.config.commands import GenerateConfig
from padless.config.options import DataOptions
from padless.data.encoding.encoder import Encoder
from padless.data.encoding.tokenizer import Tokenizer
from padless.errors import UserError
from padless.files.paths import cache_folder
from padless.models.devices import choose_device, seed_device
from padless.models.finding import find_source, with_tokenizer
from padless.models.kinds import DECODER
from padless.models.layers import positions_of
from padless.models.weights import load_model
from padless.reports.terminal import harmless
from padless.tasks.registry import pretraining_task

USUAL_NEW_TOKENS = 256


def run_generate(config: GenerateConfig) -> None:
    write = generator(config)
    if config.prompt is not None:
        print(harmless(write(config.prompt)), flush=True)
        return
    if sys.stdin.isatty():
        print("Type a prompt and press Enter. Ctrl-D ends.", file=sys.stderr)
    for line in filter(str.strip, sys.stdin):
        print(harmless(write(line.rstrip("\r\n"))), flush=True)


def generator(config: GenerateConfig) -> Callable[[str], str]:
    """Load the model once, and return a function from a prompt to what the model writes after it."""
    typed = DataOptions(paths=("-",))
    source = find_source(config.model, [DECODER], cache_folder(config.cache_dir))
    source, tokenizer = with_tokenizer(source, pretraining_task(DECODER).data, typed)
    model = load_model(source, choose_device(config.device)).eval()
    encoder = Encoder(tokenizer.rules(), typed)
    chat = bool(tokenizer.hf_tokenizer.chat_template) if config.chat is None else config.chat
    return lambda prompt: complete(model, tokenizer, encoder.prompt(prompt, chat=chat), config, positions_of(model))


def complete(model: Any, tokenizer: Tokenizer, ids: list[int], config: GenerateConfig, positions: int | None) -> str:
    """Return what the model writes after `ids`, less its stop token. Its own settings hold where `config` has none."""
    if not ids:
        raise UserError("The prompt is empty. Give one with --prompt.")
    if positions and len(ids) >= positions:
        raise UserError(f"The prompt has {len(ids)} tokens, and the model {positions} positions. Shorten it.")
    room = config.max_new_tokens or _own_limit(model.generation_config, len(ids))
    settings: dict[str, Any] = {"max_new_tokens": min(room, positions - len(ids)) if positions else room}
    if config.temperature:
        settings |= {"do_sample": True, "temperature": config.temperature}
    elif config.temperature is not None:
        settings |= {"do_sample": False}
    prompt = torch.tensor([ids], device=model.device)
    seed_device(model.device, config.seed)
    # The tokenizer is for a generation config that has stop strings.
    output = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), tokenizer=tokenizer.hf_tokenizer, **settings
    )
    written = getattr(output, "sequences", output)[0].tolist()
    stops = model.generation_config.eos_token_id
    if written[-1] in (stops if isinstance(stops, list) else [stops]):
        written.pop()
    # Decoded with the prompt: alone, some tokenizers would drop the first word's space.
    whole_text = tokenizer.hf_tokenizer.decode(written, skip_special_tokens=True)
    prompt_text = tokenizer.hf_tokenizer.decode(ids, skip_special_tokens=True)
    return whole_text.removeprefix(prompt_text)


def _own_limit(generation_config: GenerationConfig, prompt_tokens: int) -> int:
    """Return the most tokens to write by the model's settings. A `max_length` counts the prompt too."""
    if generation_config.max_new_tokens:
        return generation_config.max_new_tokens
    room = (generation_config.max_length or 0) - prompt_tokens
    return room if room > 0 else USUAL_NEW_TOKENS
