"""What --group-by-prefix costs in held-out loss: a tiny Llama on questions about real passages, grouped and not.

Each passage is the opening of a Wikipedia article. A question names three of its words, and the answer is the words
that follow them. The held-out passages are from other articles.
"""

import argparse
import contextlib
import io
import json
import random
import statistics
import tempfile
from pathlib import Path

import tokenizers
import transformers

import padless
from benchmarks import data
from padless.cli.main import main as command

PASSAGE_WORDS = 50
ASKED_WORDS = 3
ANSWER_WORDS = 8
QUESTIONS = 8
HELD_OUT_ARTICLES = 150
VOCABULARY = 1024
SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 192}
LEARNING_RATE = 5e-3


def questions_on(passages: list[list[str]]) -> list[dict]:
    draws = random.Random(0)
    records = []
    for words in passages:
        for start in draws.sample(range(ASKED_WORDS, PASSAGE_WORDS - ANSWER_WORDS + 1), QUESTIONS):
            asked = " ".join(words[start - ASKED_WORDS : start])
            answer = " ".join(words[start : start + ANSWER_WORDS])
            records.append({"prompt": f"{' '.join(words)}\nWhat follows {asked}?\n", "completion": f" {answer}"})
    draws.shuffle(records)
    return records


def build(folder: Path) -> dict:
    """Write the model's config, its tokenizer and the data. Return the options that name them."""
    articles = [record["text"].split()[:PASSAGE_WORDS] for record in data.read("text/enwiki.jsonl.gz")]
    passages = [words for words in articles if len(words) == PASSAGE_WORDS]
    random.Random(0).shuffle(passages)
    held_out = passages[:HELD_OUT_ARTICLES]
    training = passages[HELD_OUT_ARTICLES:]
    print(f"{len(training):,} passages to train on and {len(held_out)} held out, with {QUESTIONS} questions each\n")

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(map(" ".join, training), VOCABULARY, special_tokens=["</s>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    model = folder / "llama"
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(model)
    transformers.LlamaConfig(vocab_size=VOCABULARY, bos_token_id=None, eos_token_id=0, **SIZES).save_pretrained(model)
    return {
        "model": model,
        "data": data.write(folder / "train.jsonl", questions_on(training)),
        "eval_data": data.write(folder / "held-out.jsonl", questions_on(held_out)),
        "cache_dir": folder,
    }


def inspected(options: dict, *, grouped: bool) -> dict:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    if grouped:
        flags.append("--group-by-prefix")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        command(["inspect", "--json", "--from-scratch", *flags])
    return json.loads(printed.getvalue())


def held_out_loss(options: dict, seed: int, *, grouped: bool) -> float:
    with tempfile.TemporaryDirectory() as out:
        trained = padless.train(
            out=out, from_scratch=True, precision="fp32", keep_last=0, seed=seed, group_by_prefix=grouped, **options
        )
    return trained.evaluations[-1]["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--step-tokens", type=int, nargs="+", default=[4096])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = build(Path(folder))
        print("| Tokens a step | Steps | Grouped | Tokens over those of the trees | Held-out loss, by seed | Mean |")
        print("|---|---|---|---|---|---|")
        for step_tokens in arguments.step_tokens:
            options = files | {"step_tokens": step_tokens, "epochs": 1, "lr": LEARNING_RATE, "eval_every": 10**6}
            for grouped in (False, True):
                plan = inspected(options, grouped=grouped)
                losses = [held_out_loss(options, seed, grouped=grouped) for seed in range(arguments.seeds)]
                cells = [f"{step_tokens:,}", f"{plan['steps']:,}", "yes" if grouped else "no"]
                cells += [f"{plan['prefixes']['ratio']:.2f}x", ", ".join(f"{loss:.3f}" for loss in losses)]
                print(f"| {' | '.join(cells)} | {statistics.mean(losses):.3f} |", flush=True)


if __name__ == "__main__":
    main()
