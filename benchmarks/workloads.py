"""What every contender trains: the same starting weights, and the same examples in each step."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import data

SMOL_CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 100000,
    "initializer_range": 1 / 24,
    "tie_word_embeddings": True,
}
# Quantiles of Dolly's lengths under SmolLM2's tokenizer, for runs that may download nothing.
QUANTILES = (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.998, 1)
TEXT_LENGTHS = (5, 21, 27, 41, 61, 81, 106, 142, 191, 260, 398, 572, 880, 1200, 2114, 8708)
PROMPT_LENGTHS = (1, 6, 7, 9, 11, 13, 16, 25, 64, 161, 278, 421, 665, 945, 1885, 8421)
ANSWER_LENGTHS = (1, 5, 10, 16, 24, 34, 46, 62, 83, 113, 177, 265, 424, 598, 1050, 5745)
TEMPLATE_TOKENS = 30
HELD_OUT_EXAMPLES = 6
LR = 5e-4


@dataclass(frozen=True)
class Workload:
    name: str
    steps: int
    warm_steps: int = 1  # Run but not timed.
    max_length: int = 2048
    step_tokens: int = 4096
    layers: int = 8
    chats: bool = False
    random_ids: bool = False


def build(workload: Workload, folder: Path) -> None:
    """Writes `model`, `store` and `examples.json`, which holds padless's own plan for the peers to follow."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from padless.config.options import DataOptions
    from padless.encoding.tokenizer import load_tokenizer
    from padless.files import hub
    from padless.loading.steps import Step
    from padless.planning.account import select
    from padless.planning.micro import Layout
    from padless.planning.plan import Plan
    from padless.preparing.prepare import prepare

    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=workload.layers, **SMOL_CONFIG)).save_pretrained(folder / "model")
    enough = workload.steps * workload.step_tokens // 120 + 100
    if workload.random_ids:
        records = _random_records(workload, enough, folder / "model")
    else:
        records = data.dolly(chats=workload.chats)[:enough]
        source = hub.locate(data.SMOL_INSTRUCT if workload.chats else data.SMOL)
        hub.write_files(folder / "model", hub.read_files(source, hub.TOKENIZER_FILES))
    tokenizer = load_tokenizer(str(folder / "model"))

    def store(name, chosen):
        options = DataOptions(paths=(data.write(folder / f"{name}.jsonl", chosen),))
        return prepare(options, tokenizer, "causal", folder / name)

    def steps(prepared):
        plan = Plan(select(prepared, workload.max_length).selection, workload.step_tokens, seed=0)
        for number in range(plan.epoch_steps):
            batches = Step(prepared, plan.step(number), Layout(micro_tokens=1), torch.device("cpu"))
            yield [{"input_ids": b.input_ids.tolist(), "labels": [-100, *b.labels.tolist()[:-1]]} for b in batches]

    # A little under the steps' capacity, so that a peer that packs fixed rows needs the same number of steps.
    lengths = store("all", records).index(0).lengths
    taken = int(np.searchsorted(lengths.cumsum(), workload.steps * workload.step_tokens - 0.05 * workload.step_tokens))
    held_out = [example for step in steps(store("held-out", records[-HELD_OUT_EXAMPLES:])) for example in step]
    examples = {"steps": list(steps(store("store", records[:taken]))), "held_out": held_out}
    (folder / "examples.json").write_text(json.dumps(examples))


def _random_records(workload: Workload, count: int, model: Path) -> list[dict]:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {"<|endoftext|>": 0} | {str(number): number for number in range(1, SMOL_CONFIG["vocab_size"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>").save_pretrained(model)
    random = np.random.default_rng(0)

    def words(lengths, extra=0):
        # Skewed as words are, so that there is something to learn and the losses can be compared.
        length = round(np.interp(random.random(), QUANTILES, lengths)) + extra
        return "".join(f"{number} " for number in (len(vocabulary) ** random.random(length)).astype(int))

    if workload.chats:
        return [
            {"prompt": words(PROMPT_LENGTHS, TEMPLATE_TOKENS), "completion": words(ANSWER_LENGTHS)}
            for _ in range(count)
        ]
    return [{"text": words(TEXT_LENGTHS)} for _ in range(count)]


def model_flops(workload: Workload, examples: list[dict]) -> float:
    """Forward and backward, of real tokens alone: 6 for each weight used, and the causal half of attention."""
    hidden, inner = SMOL_CONFIG["hidden_size"], SMOL_CONFIG["intermediate_size"]
    shared = hidden * SMOL_CONFIG["num_key_value_heads"] // SMOL_CONFIG["num_attention_heads"]
    layer = 2 * hidden * hidden + 2 * hidden * shared + 3 * hidden * inner
    lengths = np.array([len(example["input_ids"]) for example in examples])
    targets = sum(label != -100 for example in examples for label in example["labels"])
    body = workload.layers * (layer * lengths.sum() + hidden * (lengths**2).sum())
    return 6.0 * (body + SMOL_CONFIG["vocab_size"] * hidden * targets)
