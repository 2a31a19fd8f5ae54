"""The flags of `sockeye-train` and `sockeye-prepare-data`, version 3.1, with their defaults for those left out."""

import math
from collections.abc import Sequence
from typing import Any

from padless.errors import UserError
from padless.importers.toolkits import WORDS_IN_A_SENTENCE, Flags, read_flags

_SHORT = {"s": "source", "t": "target", "o": "output", "d": "prepared-data", "b": "batch-size"}
_SHORT |= {"vs": "validation-source", "vt": "validation-target"}
_ACTIVATIONS = {"relu": "relu", "swish1": "swish", "gelu": "gelu"}
_UNITS = {"word": "words", "max-word": "words with padding", "sentence": "sentences"}
_SCHEDULES = {"plateau-reduce": "plateau", "inv-sqrt-decay": "inverse-sqrt", "linear-decay": "polynomial"}
_SCHEDULES |= {"none": "constant"}
_REASONS = {
    "bucket-width bucket-scaling no-bucketing batch-sentences-multiple-of": "nothing is padded, so there are no "
    "buckets",
    "prepared-data": "its shards are not read. Add the flags of sockeye-prepare-data, or give --source and --target "
    "to `train`",
    "use-cpu device-id": "padless takes a GPU where there is one; see --device",
    "quiet quiet-secondary-workers loglevel no-logfile": "metrics.jsonl and run.json hold every figure",
}


def convert(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Our YAML's content, and what could not be carried over."""
    given = read_flags("sockeye", words, _SHORT)
    flags: dict[str, Any] = {"task": "translation", "model": "transformer-base", "seed": given.number("seed", 1)}
    flags |= {"model_config": _model(given), "gpu_precision": "fp16" if given.is_on("amp") else "fp32"}
    flags |= _data(given) | _step(given) | _updates(given) | _validation(given) | {"out": given.get("output")}
    flags |= {"epochs": given.number("max-num-epochs", 0) or None, "steps": given.number("max-updates", 0) or None}
    given.check_end(flags)
    if flags["source"]:
        given.get("prepared-data")
    if flags["schedule"] == "plateau" and not flags.get("metrics"):
        given.notes.append("the plateau schedule needs held-out data. Give `train` --eval-source and --eval-target.")
    given.notes.append(
        "attention has biases and the output layer none, and the decoder starts from zeros, not from <s>."
    )
    return given.tree(flags), given.notes + given.left_out(_REASONS)


def _data(given: Flags) -> dict[str, Any]:
    flags = {side: given.get(side) for side in ("source", "target")}
    flags |= {f"eval_{side}": given.get(f"validation-{side}") for side in ("source", "target")}
    flags["max_length"] = 1 + given.larger("max-seq-len", 95)  # Ours counts the end token.
    ties = str(given.get("weight-tying-type", "src_trg_softmax"))
    if ties != "src_trg_softmax":
        given.notes.append("not carried over: source, target and output share one table of embeddings.")
    flags |= {"pretokenized": True, "separate_vocabs": not given.is_on("shared-vocab") and "src_trg" not in ties}
    flags["vocabs"] = list(dict.fromkeys(filter(None, (given.get("source-vocab"), given.get("target-vocab")))))
    words = given.larger("num-words", 0)
    return flags | {"vocab_size": words + 3 if words else 2**30}


def _model(given: Flags) -> dict[str, Any]:
    before, after = given.words("transformer-preprocess", "n")[0], given.words("transformer-postprocess", "dr")[0]
    if (before.replace("d", ""), after.replace("d", "")) not in (("n", "r"), ("", "rn")):
        raise UserError(
            f"sockeye: processes sublayers by {before!r} and {after!r}. padless has pre-norm (n, dr) and post-norm "
            "(drn)."
        )
    config = {"d_model": given.number("transformer-model-size", 512), "normalize_before": "n" in before}
    for place, side in enumerate(("encoder", "decoder")):
        config[f"{side}_layers"] = given.number("num-layers", 6, place)
        config[f"{side}_attention_heads"] = given.number("transformer-attention-heads", 8, place)
        config[f"{side}_ffn_dim"] = given.number("transformer-feed-forward-num-hidden", 2048, place)
    activation = given.words(key := "transformer-activation-type", "relu")[0]
    config["activation_function"] = _ACTIVATIONS[given.among(key, activation, _ACTIVATIONS)]
    rates = {"dropout": "prepost", "attention_dropout": "attention", "activation_dropout": "act"}
    config |= {name: float(given.number(f"transformer-dropout-{key}", 0.1)) for name, key in rates.items()}
    return config | {
        "input_dropout": config["dropout"] * ("d" in before),
        "embedding_dropout": float(given.number("embed-dropout", 0)),
    }


def _step(given: Flags) -> dict[str, Any]:
    """The number of processes is torchrun's flag, which may be given too."""
    size, interval = given.number("batch-size", 4096), given.number("update-interval", 1)
    is_guess = given.is_on("dist") and not given.get("nproc-per-node")
    devices = given.number("nproc-per-node", 1 + is_guess) * given.number("nnodes", 1)
    unit = _UNITS[given.choice("batch-type", _UNITS, "word")]
    total = size * interval * devices
    reckoning = f"{size:,} {unit} x {interval} (--update-interval) x {devices} (devices)"
    if is_guess:
        reckoning += (
            f". Each device adds {size * interval:,}; --dist does not say how many there are, so add --nproc_per_node N"
        )
    if unit == "sentences":
        given.say_step(total * WORDS_IN_A_SENTENCE, f"{WORDS_IN_A_SENTENCE} (a guess) x {reckoning}", is_estimate=True)
        return {"step_examples": total}
    given.say_step(total, reckoning, is_estimate=is_guess or unit != "words")
    return {"step_tokens": total}


def _updates(given: Flags) -> dict[str, Any]:
    given.choice("optimizer", ["adam"], "adam")
    rate, warmup = given.number("initial-learning-rate", 2e-4), given.number("learning-rate-warmup", 0)
    flags = {"lr": rate, "warmup_steps": warmup, "label_smoothing": given.number("label-smoothing", 0.1)}
    flags |= {"betas": [given.number("optimizer-betas", usual, n) for n, usual in enumerate((0.9, 0.999))]}
    flags |= {"eps": given.number("optimizer-eps", 1e-8), "weight_decay": 0}
    if given.number("weight-decay", 0):
        given.notes.append("not carried over: --weight-decay joins the gradient in Sockeye, and ours is AdamW's.")
    limit = given.number("gradient-clipping-threshold", 1)
    flags["clip_norm"] = limit * (given.choice("gradient-clipping-type", ("none", "norm"), "none") == "norm")
    flags["schedule"] = _SCHEDULES[given.choice("learning-rate-scheduler-type", _SCHEDULES, "plateau-reduce")]
    if flags["schedule"] == "inverse-sqrt":  # Sockeye divides by the root of the step from the start.
        flags["lr"] = rate / math.sqrt(max(1, warmup))
    if flags["schedule"] == "plateau":
        flags["plateau_factor"] = given.number("learning-rate-reduce-factor", 0.9)
        flags["plateau_patience"] = given.number("learning-rate-reduce-num-not-improved", 8)
        given.notes.append("not carried over: on a plateau the rate falls, but the best weights are not loaded again.")
    return flags


def _validation(given: Flags) -> dict[str, Any]:
    every = given.number("checkpoint-interval", 4000)
    flags = {"save_every": every}
    if not given.get("validation-source"):
        return flags
    metric = given.choice("optimized-metric", ("perplexity", "accuracy", "bleu", "chrf"), "perplexity")
    decoded = ["bleu", "chrf"] * bool(given.number("decode-and-evaluate", 500))
    given.notes += ["all held-out lines are translated, not a sample of them."] * bool(decoded)
    flags |= {"metrics": list(dict.fromkeys([metric, *decoded])), "select": metric, "eval_every": every}
    return flags | {"early_stopping": given.number("max-num-checkpoint-not-improved", 0) or None, "beam_size": 5}
