"""The flags of `marian`, version 1.12, with its defaults for those that are left out."""

import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from padless.errors import UserError
from padless.importers.toolkits import WORDS_IN_A_SENTENCE, Flags, read_flags

_SHORT = {"c": "config", "m": "model", "t": "train-sets", "v": "vocabs", "e": "after-epochs", "d": "devices"}
_SHORT |= {"w": "workspace", "l": "learn-rate", "b": "beam-size", "n": "normalize", "o": "optimizer"}
_METRICS = {"cross-entropy": "loss", "ce-mean-words": "loss", "perplexity": "perplexity", "translation": "command"}
_METRICS |= {"bleu": "bleu", "bleu-detok": "bleu", "chrf": "chrf"}
_REASONS = {
    "maxi-batch maxi-batch-sort": "a step is a plain shuffle, and nothing is padded, so nothing is sorted beforehand",
    "sqlite tempdir shuffle-in-ram": "the store is shuffled by its index",
    "log valid-log lr-report disp-freq disp-first quiet quiet-translation": "metrics.jsonl and run.json hold every "
    "figure",
    "valid-translation-output": "translations are saved in the run's folder",
    "keep-best overwrite": "the best model by each metric is always kept, and --keep-last counts the checkpoints",
    "cpu-threads": "OMP_NUM_THREADS sets the threads",
    "workspace": "padless measures what fits",
}


def convert(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Our YAML's content, and what could not be carried over."""
    given = read_flags("marian", words, _SHORT)
    given.choice("type", ["transformer"], "transformer")
    flags: dict[str, Any] = {"task": "translation", "model": "transformer-base", "seed": given.number("seed", 0)}
    if preset := given.get("task"):
        raise UserError(
            f"marian: --task {preset} stands for many flags. Give those, as `marian --dump-config expand` prints them."
        )
    is_half = given.is_on("fp16") or given.many("precision")[:1] == ["float16"]
    flags |= _data(given) | {"model_config": _model(given), "gpu_precision": "fp16" if is_half else "fp32"}
    tokens = _step(given, flags)
    flags |= _updates(given, tokens) | _validation(given, tokens)
    flags |= {"epochs": given.number("after-epochs", 0) or None, "steps": given.number("after-batches", 0) or None}
    for limit in str(given.get("after", "0e")).split(","):
        name, number = ("epochs", limit[:-1]) if limit.endswith("e") else ("steps", limit)
        flags[name] = _steps(Flags("marian", {"after": number}), "after", 0, tokens) or flags[name]
    flags["save_every"] = _steps(given, "save-freq", 10000, tokens)
    flags["out"] = str(given.get("model", "")).removesuffix(".npz")
    given.check_end(flags)
    given.notes.append("positions are Sockeye's sinusoids, which differ slightly, and the output layer has no bias.")
    return given.tree(flags), given.notes + given.left_out(_REASONS)


def _steps(given: Flags, key: str, default: int, tokens: int) -> int:
    """An interval in updates or, with a `t` after it, in target tokens."""
    if found := re.fullmatch(r"(\d+)([kMG]?)t", str(given.get(key))):
        return -(-int(found[1]) * {"": 1, "k": 10**3, "M": 10**6, "G": 10**9}[found[2]] // tokens)
    return given.number(key, default)


def _data(given: Flags) -> dict[str, Any]:
    flags: dict[str, Any] = {"max_length": given.number("max-length", 50)}
    for prefix, key in (("", "train-sets"), ("eval_", "valid-sets")):
        if len(files := given.many(key)) > 2:
            raise UserError(f"marian: --{key} has {len(files)} files, and padless one source and one target.")
        names = ("source", "target") if len(files) == 2 else ("data",)
        flags |= {prefix + name: file for name, file in zip(names, files, strict=False)}
    given.get("tsv")
    vocabs = list(dict.fromkeys(map(str, given.many("vocabs"))))
    flags |= {"pretokenized": not any(name.endswith(".spm") for name in vocabs), "separate_vocabs": len(vocabs) != 1}
    if vocabs and all(Path(name).is_file() for name in vocabs):
        given.get("dim-vocabs")
        return flags | {"vocabs": vocabs}
    given.notes.append("no vocabulary file was found, so one is made from the data, as Marian would.")
    return flags | {"vocab_size": given.larger("dim-vocabs", 0) or (2**30 if flags["pretokenized"] else 32000)}


def _model(given: Flags) -> dict[str, Any]:
    before, after = str(given.get("transformer-preprocess", "")), str(given.get("transformer-postprocess", "dan"))
    top, embedded = given.get("transformer-postprocess-top", ""), given.get("transformer-postprocess-emb", "d")
    shape = (before.replace("True", "").replace("d", ""), after.replace("d", ""))
    if shape not in (("", "an"), ("n", "a")):
        raise UserError(
            f"marian: processes sublayers by {before!r} and {after!r}. padless has post-norm (dan) and pre-norm (n, "
            "da)."
        )
    if embedded != "d" or "d" not in after or (top == "n") != ("n" in before):
        given.notes.append(
            "not carried over: dropout follows the embeddings and each sublayer, and pre-norm alone ends in a norm."
        )
    given.get("tied-embeddings")
    if not any([given.is_on("tied-embeddings-all"), given.is_on("tied-embeddings-src")]):
        given.notes.append("not carried over: source and target share one table of embeddings.")
    rate = given.number("transformer-dropout", 0)
    return {
        "d_model": given.number("dim-emb", 512),
        "encoder_layers": given.number("enc-depth", 1),
        "decoder_layers": given.number("dec-depth", 1),
        "num_attention_heads": given.number("transformer-heads", 8),
        "intermediate_size": given.number("transformer-dim-ffn", 2048),
        "normalize_before": "n" in before,
        "activation_function": given.choice("transformer-ffn-activation", ("swish", "relu", "gelu"), "swish"),
        "tie_word_embeddings": True,
        "dropout": float(rate),
        "input_dropout": float(rate * ("d" in before)),
        "attention_dropout": float(given.number("transformer-dropout-attention", 0)),
        "activation_dropout": float(given.number("transformer-dropout-ffn", 0)),
    }


def _step(given: Flags, flags: dict[str, Any]) -> int:
    """Sets the step's size in `flags`, and returns its target tokens."""
    devices = given.number("num-devices", 0) or len(given.many("devices", [0]))
    delay = given.number("optimizer-delay", 1)
    if not given.is_on("sync-sgd") and devices > 1:
        given.notes.append("without --sync-sgd each device updates alone. padless is always synchronous.")
        devices = 1
    # With --sync-sgd, a batch of a stated size is split over the devices and the delay. A fitted one is each one's.
    times = 1 if given.is_on("sync-sgd") and not given.is_on("mini-batch-fit") else devices * delay
    how = ", which any devices and delay share"
    if times > 1:
        how = f" x {devices} (devices) x {delay} (--optimizer-delay)"
    if given.is_on("mini-batch-fit"):
        batch = _fitting(given, flags)
        reckoning = f"{batch:,}{how}. --workspace is megabytes, not words, so this is a guess at what fits in it. "
        reckoning += "Marian's log has the true number: give that as --step-tokens"
    elif batch := given.number("mini-batch-words", 0):
        reckoning = f"{batch:,} (--mini-batch-words, which counts source words){how}"
    else:
        sentences = given.number("mini-batch", 64)
        flags["step_examples"] = round(sentences * times)
        batch = sentences * WORDS_IN_A_SENTENCE
        reckoning = f"{sentences} sentences x {WORDS_IN_A_SENTENCE} (a guess){how}"
    tokens = round(batch * times)
    given.say_step(tokens, reckoning, is_estimate=True)
    flags["step_tokens"] = None if "step_examples" in flags else tokens
    return tokens


def _fitting(given: Flags, flags: dict[str, Any]) -> int:
    """By the numbers that the backward pass keeps for a target token and a source token, and three for each logit."""
    if (megabytes := given.number("workspace", 2048)) < 0:
        raise UserError("marian: a negative --workspace depends on the device. Give its megabytes.")
    model, words = flags["model_config"], min(flags.get("vocab_size", 32000), 32000)
    layers = {16: model["encoder_layers"], 26: model["decoder_layers"]}
    kept = 3 * words + sum(n * (wide * model["d_model"] + 3 * model["intermediate_size"]) for wide, n in layers.items())
    return max(100, int(round(megabytes * 2**20 / kept / (2 if flags["gpu_precision"] == "fp16" else 4), -2)))


def _updates(given: Flags, tokens: int) -> dict[str, Any]:
    given.choice("optimizer", ["adam"], "adam")
    count, usual = len(given.many("optimizer-params")), enumerate((0.9, 0.999, 1e-8))
    beta1, beta2, eps = (given.number("optimizer-params", value, n) if n < count else value for n, value in usual)
    flags = {"lr": given.number("learn-rate", 1e-4), "betas": [beta1, beta2], "eps": eps, "weight_decay": 0}
    flags |= {"warmup_steps": given.number("lr-warmup", 0), "label_smoothing": given.number("label-smoothing", 0)}
    decay = given.number("lr-decay-inv-sqrt", 0)
    flags |= {"schedule": "inverse-sqrt", "decay_steps": decay} if decay else {"schedule": "constant"}
    if len(given.many("lr-decay-inv-sqrt")) > 1:
        given.notes.append("not carried over: the second value of --lr-decay-inv-sqrt.")
    flags["clip_norm"] = limit = given.number("clip-norm", 1)
    if limit and given.get("cost-type", "ce-sum") != "ce-mean-words":
        given.notes.append(
            f"Marian's --clip-norm {limit} limits the gradient of a summed loss. On a mean that would be "
            f"{limit / tokens:.1g}, which cuts every update, and which Adam all but undoes. Here {limit} limits the "
            "mean's gradient, so only spikes are cut."
        )
    is_bare = given.get("exponential-smoothing") is True
    return flags | {"smoothing": 1e-4 if is_bare else given.number("exponential-smoothing", 0) or None}


def _validation(given: Flags, tokens: int) -> dict[str, Any]:
    flags = {"beam_size": given.number("beam-size", 12), "length_factor": given.number("max-length-factor", 3)}
    flags |= {"length_penalty": 1 if given.get("normalize") is True else given.number("normalize", 0)}
    flags |= {"batch_lines": given.number("valid-mini-batch", 32)}
    if not given.get("valid-sets"):
        return flags
    names, script = given.many("valid-metrics", ["cross-entropy"]), str(given.get("valid-script-path", ""))
    metrics = [_METRICS[given.among("valid-metrics", name, _METRICS)] for name in names]
    if "command" in metrics and (found := shutil.which(str(Path(script).absolute())) or shutil.which(script)):
        flags["score_command"] = shlex.quote(found)
    elif "command" in metrics:
        metrics[metrics.index("command")] = "bleu"
        given.notes.append(f"not carried over: --valid-script-path {script} is no program here, so BLEU stands in.")
    if "cross-entropy" in names:
        given.notes.append(
            "held-out loss is for each token, and Marian's cross-entropy for each sentence. They rank alike."
        )
    flags |= {"metrics": list(dict.fromkeys(metrics)), "select": metrics[0]}
    flags["eval_every"] = _steps(given, "valid-freq", 10000, tokens)
    return flags | {"early_stopping": given.number("early-stopping", 10) or None}
