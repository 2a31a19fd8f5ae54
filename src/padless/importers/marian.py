"""The flags of `marian`, version 1.12, with its defaults for those that are left out."""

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
    "task": "Marian's presets are not read; give their flags",
    "workspace": "padless measures what fits",
}


def convert(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Our YAML's content, and what could not be carried over."""
    given = read_flags("marian", words, _SHORT)
    given.one_of("type", "transformer", {"transformer": None})
    flags: dict[str, Any] = {"task": "translation", "model": "transformer-base", "seed": given.number("seed", 0)}
    flags |= _data(given) | {"model_config": _model(given), "gpu_precision": "fp16" if given.is_on("fp16") else "fp32"}
    flags |= _updates(given, _step(given, flags)) | _validation(given)
    flags |= {"epochs": given.number("after-epochs", 0) or None, "steps": given.number("after-batches", 0) or None}
    flags |= {"save_every": given.number("save-freq", 10000), "out": str(given.get("model", "")).removesuffix(".npz")}
    if not (flags["epochs"] or flags["steps"]):
        given.notes.append("Marian has no last epoch here, and padless needs one: it is 10, unless you give --epochs.")
    given.notes.append("positions are Sockeye's sinusoids, which differ slightly, and the output layer has no bias.")
    return given.tree(flags), given.notes + given.left_out(_REASONS)


def _data(given: Flags) -> dict[str, Any]:
    flags: dict[str, Any] = {"max_length": given.number("max-length", 50)}
    for prefix, key in (("", "train-sets"), ("eval_", "valid-sets")):
        if len(files := given.many(key)) > 2:
            raise UserError(f"marian: --{key} has {len(files)} files, and padless one source and one target.")
        flags |= dict(
            zip((f"{prefix}source", f"{prefix}target") if files[1:] else (f"{prefix}data",), files, strict=False)
        )
    given.get("tsv")
    vocabs = list(dict.fromkeys(map(str, given.many("vocabs"))))
    flags |= {"pretokenized": not any(name.endswith(".spm") for name in vocabs), "separate_vocabs": len(vocabs) != 1}
    if vocabs and all(Path(name).is_file() for name in vocabs):
        given.get("dim-vocabs")
        return flags | {"vocabs": vocabs}
    given.notes.append("no vocabulary file was found, so one is made from the data, as Marian would.")
    return flags | {"vocab_size": given.number("dim-vocabs", 0) or (2**30 if flags["pretokenized"] else 32000)}


def _model(given: Flags) -> dict[str, Any]:
    before, after = (
        str(given.get(f"transformer-{key}", usual)) for key, usual in (("preprocess", ""), ("postprocess", "dan"))
    )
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
    ties = [given.is_on(f"tied-embeddings{part}") for part in ("-all", "", "-src")]
    if not (ties[0] or ties[2]):
        given.notes.append("not carried over: source and target share one table of embeddings.")
    rate, heads, inner = (
        given.number("transformer-dropout", 0),
        given.number("transformer-heads", 8),
        given.number("transformer-dim-ffn", 2048),
    )
    return {
        "d_model": given.number("dim-emb", 512),
        **{"encoder_layers": given.number("enc-depth", 1), "decoder_layers": given.number("dec-depth", 1)},
        **{"num_attention_heads": heads, "intermediate_size": inner, "normalize_before": "n" in before},
        "activation_function": given.one_of(
            "transformer-ffn-activation", "swish", {n: n for n in ("swish", "relu", "gelu")}
        ),
        "tie_word_embeddings": True,
        **{"dropout": float(rate), "input_dropout": float(rate * ("d" in before))},
        "attention_dropout": float(given.number("transformer-dropout-attention", 0)),
        "activation_dropout": float(given.number("transformer-dropout-ffn", 0)),
    }


def _step(given: Flags, flags: dict[str, Any]) -> int:
    """Sets the step's size in `flags`, and returns its target tokens."""
    devices = len(given.many("devices", [0]))
    if not given.is_on("sync-sgd") and devices > 1:
        given.notes.append("without --sync-sgd each device updates alone. padless is always synchronous.")
        devices = 1
    delay = given.number("optimizer-delay", 1)
    times = f"{devices} (devices) x {delay} (--optimizer-delay)"
    if given.is_on("mini-batch-fit"):
        if (megabytes := given.number("workspace", 2048)) < 0:
            raise UserError("marian: a negative --workspace depends on the device. Give its megabytes.")
        # The numbers that the backward pass keeps for a target token and a source token, and three for each logit.
        model, words = flags["model_config"], min(flags.get("vocab_size", 32000), 32000)
        layers = {16: model["encoder_layers"], 26: model["decoder_layers"]}
        kept = (
            sum(n * (width * model["d_model"] + 3 * model["intermediate_size"]) for width, n in layers.items())
            + 3 * words
        )
        batch = round(megabytes * 2**20 / kept / (2 if flags["gpu_precision"] == "fp16" else 4), -2) or 100
        reckoning = f"{batch:,.0f} x {times}. --workspace {megabytes} is megabytes, not words; this is a guess at what "
        reckoning += "fits in it. Marian's log has the true number: give that as --step-tokens"
    elif batch := given.number("mini-batch-words", 0):
        reckoning = f"{batch:,} (--mini-batch-words, which counts source words) x {times}"
    else:
        flags["step_examples"] = round((sentences := given.number("mini-batch", 64)) * devices * delay)
        batch, reckoning = (
            sentences * WORDS_IN_A_SENTENCE,
            f"{sentences} sentences x {WORDS_IN_A_SENTENCE} (a guess) x {times}",
        )
    given.say_step(tokens := round(batch * devices * delay), reckoning, is_estimate=True)
    flags["step_tokens"] = None if "step_examples" in flags else tokens
    return tokens


def _updates(given: Flags, tokens: int) -> dict[str, Any]:
    given.one_of("optimizer", "adam", {"adam": None})
    moments = [*map(float, given.many("optimizer-params"))]
    beta1, beta2, eps = (moments + [0.9, 0.999, 1e-8][len(moments) :])[:3]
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
            f"{limit / tokens:.1g}, "
            f"which cuts every update, and which Adam all but undoes. Here {limit} limits the mean's gradient, so "
            "only spikes are cut."
        )
    is_bare = given.get("exponential-smoothing") is True
    return flags | {"smoothing": 1e-4 if is_bare else given.number("exponential-smoothing", 0) or None}


def _validation(given: Flags) -> dict[str, Any]:
    flags = {"beam_size": given.number("beam-size", 12), "length_factor": given.number("max-length-factor", 3)}
    flags |= {"length_penalty": 1 if given.get("normalize") is True else given.number("normalize", 0)}
    flags |= {"batch_lines": given.number("valid-mini-batch", 32)}
    if not given.get("valid-sets"):
        return flags
    names, script = given.many("valid-metrics", ["cross-entropy"]), str(given.get("valid-script-path", ""))
    metrics = [Flags("marian", {"valid-metrics": name}).one_of("valid-metrics", "", _METRICS) for name in names]
    if "command" in metrics and (found := shutil.which(str(Path(script).absolute())) or shutil.which(script)):
        flags["score_command"] = shlex.quote(found)
    elif "command" in metrics:
        metrics[metrics.index("command")] = "bleu"
        given.notes.append(f"not carried over: --valid-script-path {script} is no program here, so BLEU stands in.")
    if "cross-entropy" in names:
        given.notes.append(
            "held-out loss is for each token, and Marian's cross-entropy for each sentence. They rank alike."
        )
    flags |= {
        "metrics": list(dict.fromkeys(metrics)),
        "select": metrics[0],
        "eval_every": given.number("valid-freq", 10000),
    }
    return flags | {"early_stopping": given.number("early-stopping", 10) or None}
