"""What every contender trains: the same starting weights, and the same examples in each step."""

import json
from dataclasses import dataclass, replace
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
BERT_CONFIG = {"vocab_size": 30522, "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
# Quantiles of Dolly's lengths under SmolLM2's tokenizer, for runs that may download nothing.
QUANTILES = (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.998, 1)
TEXT_LENGTHS = (5, 21, 27, 41, 61, 81, 106, 142, 191, 260, 398, 572, 880, 1200, 2114, 8708)
PROMPT_LENGTHS = (1, 6, 7, 9, 11, 13, 16, 25, 64, 161, 278, 421, 665, 945, 1885, 8421)
ANSWER_LENGTHS = (1, 5, 10, 16, 24, 34, 46, 62, 83, 113, 177, 265, 424, 598, 1050, 5745)
TEMPLATE_TOKENS = 30
MARIAN_VOCABULARY, SENTENCE = 32000, 25  # Its length is log-normal around so many tokens, as in news.
HELD_OUT_EXAMPLES = 6
NARROW = {"causal": {"hidden_size": 72}, "masked": {"hidden_size": 64}, "translation": {"d_model": 64}}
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
    task: str = "causal"
    lora_rank: int | None = None
    is_tiny: bool = False  # Narrow too. Its figures mean nothing.

    def tiny(self) -> "Workload":
        """The same job at a size that only shows that it runs."""
        return replace(self, steps=2, warm_steps=1, max_length=256, step_tokens=512, layers=1, is_tiny=True)


def build(workload: Workload, folder: Path) -> None:
    """Writes `model`, `store` and `examples.json`, which holds padless's own plan for the peers to follow."""
    import torch
    import transformers

    from padless.batching.assignment import BatchLayout
    from padless.batching.step import read_step
    from padless.config.options import DataOptions
    from padless.data.preparing.prepare import prepare, tokenizer_for
    from padless.files import hub
    from padless.models.source import PRESETS
    from padless.planning.account import select
    from padless.planning.mixture import Mixture, Part
    from padless.planning.plan import Plan
    from padless.tasks.registry import find_data_spec

    torch.manual_seed(0)
    is_masked = workload.task == "masked"
    narrow = NARROW[workload.task] if workload.is_tiny else {}
    if is_masked:
        config = transformers.BertConfig(num_hidden_layers=workload.layers, **BERT_CONFIG | narrow)
        model = transformers.BertForMaskedLM(config)
    elif workload.task == "translation":
        layers = {"encoder_layers": workload.layers, "decoder_layers": workload.layers}
        config = transformers.AutoConfig.from_pretrained(PRESETS["transformer-base"], **layers | narrow)
        model = transformers.MarianMTModel(config)
    else:
        config = transformers.LlamaConfig(num_hidden_layers=workload.layers, **SMOL_CONFIG | narrow)
        model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder / "model")
    enough = workload.steps * workload.step_tokens // 120 + 100
    if workload.task == "translation":
        records = _random_pairs(enough * 120 // SENTENCE, folder / "model")
    elif workload.random_ids:
        records = _random_records(workload, enough, folder / "model")
    else:
        records = data.dolly(chats=workload.chats)[:enough]
        source = hub.locate(data.BERT if is_masked else data.SMOL_INSTRUCT if workload.chats else data.SMOL)
        hub.write_files(folder / "model", hub.read_files(source, hub.TOKENIZER_FILES))
    spec = find_data_spec(workload.task)
    tokenizer = tokenizer_for(str(folder / "model"), DataOptions(), spec, trust_remote_code=False)

    def store(name, chosen):
        options = DataOptions(paths=(data.write(folder / f"{name}.jsonl", chosen),))
        return prepare(spec, options, tokenizer, folder / name)

    def steps(prepared):
        selected = select(prepared, spec.store_splitter(prepared, workload.max_length))
        mixture = Mixture([Part(selected)])
        plan = Plan(selected.selection, workload.step_tokens, seed=0)
        for number in range(plan.epoch_steps):
            batches = read_step(mixture, plan.step(number), BatchLayout(micro_tokens=1), torch.device("cpu"))
            yield [
                {
                    "input_ids": (b.source or b).input_ids.tolist(),
                    "labels": b.labels.roll(int(workload.task == "causal")).tolist(),
                }
                for b in batches
            ]

    # A little under the steps' capacity, so that a peer that packs fixed rows needs the same number of steps.
    every = store("all", records)
    indexes = map(every.index, range(every.blocks))
    lengths = np.concatenate([index.lengths - (index.cuts if every.ledger.pairs else 0) for index in indexes])
    if workload.chats:
        lengths[lengths > workload.max_length] = 0  # They are dropped.
    taken = int(np.searchsorted(lengths.cumsum(), workload.steps * workload.step_tokens - 0.05 * workload.step_tokens))
    held_out = [example for step in steps(store("held-out", records[-HELD_OUT_EXAMPLES:])) for example in step]
    examples = {"steps": list(steps(store("store", records[:taken]))), "held_out": held_out}
    (folder / "examples.json").write_text(json.dumps(examples))


def _random_pairs(count: int, model: Path) -> list[dict]:
    from padless.files import hub
    from padless.tasks.translation import vocabularies

    hub.write_files(model, vocabularies.of_words(["</s>", "<unk>", *map(str, range(1, MARIAN_VOCABULARY - 2))]))
    random = np.random.default_rng(0)

    def words(length):
        skewed = (MARIAN_VOCABULARY - 3) ** random.random(1 + min(200, int(length * random.lognormal(0, 0.15))))
        return " ".join(map(str, skewed.astype(int)))

    return [
        {"source": words(length), "target": words(length)} for length in SENTENCE * random.lognormal(0, 0.55, count)
    ]


def tokens_of(workload: Workload, example: dict) -> int:
    return len(example["input_ids"]) + len(example["labels"]) * (workload.task == "translation")


def _random_records(workload: Workload, count: int, model: Path) -> list[dict]:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    size = (BERT_CONFIG if workload.task == "masked" else SMOL_CONFIG)["vocab_size"]
    names = ["eos_token", *("pad_token", "cls_token", "sep_token", "mask_token") * (workload.task == "masked")]
    special = {name: "<|endoftext|>" if name == "eos_token" else f"[{name}]" for name in names}
    vocabulary = {
        token: number for number, token in enumerate([*special.values(), *map(str, range(1, size - len(names) + 1))])
    }
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(model)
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
    """Forward and backward, of real tokens alone: 6 for each weight used, and what attention may see."""
    if workload.task == "translation":  # transformer-base, by the tokens of each side.
        s, t = (np.array([len(example[side]) for example in examples]) for side in ("input_ids", "labels"))
        layer = 512**2 * 14 * (s + t) + 512 * (2 * s * s + t * t + 2 * s * t)
        return 6.0 * (workload.layers * layer + MARIAN_VOCABULARY * 512 * t).sum()
    config, matrices, sides = (BERT_CONFIG, 2, 2) if workload.task == "masked" else (SMOL_CONFIG, 3, 1)
    hidden, inner, heads = (config[name] for name in ("hidden_size", "intermediate_size", "num_attention_heads"))
    layer = 2 * hidden * hidden * (1 + config.get("num_key_value_heads", heads) / heads) + matrices * hidden * inner
    lengths = np.array([len(example["input_ids"]) for example in examples])
    targets = sum(label != -100 for example in examples for label in example["labels"])
    body = workload.layers * (layer * lengths.sum() + sides * hidden * (lengths**2).sum())
    flops = 6.0 * (body + config["vocab_size"] * hidden * targets)
    attention = 6.0 * workload.layers * sides * hidden * (lengths**2).sum()
    return attention + (flops - attention) * (4 / 6 if workload.lora_rank else 1)  # A frozen weight has no gradient.
