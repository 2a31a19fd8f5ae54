"""The flags of `sockeye-train` and `sockeye-prepare-data`, version 3.1, with their defaults for those left out."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from padless.integrations.importers import toolkits
from padless.integrations.importers.command import LAUNCHER, processes, read_command, saved_flags
from padless.integrations.importers.settings import EVERY_WEIGHT_DECAYS, LOGGED, Imported, Settings, not_carried

Value = TypeVar("Value")

_USAGE = "Give Sockeye's args.yaml, the flags of sockeye-train, or both. sockeye-prepare-data's command may come first."
_SHORT = {
    "s": "source",
    "t": "target",
    "o": "output",
    "d": "prepared-data",
    "b": "batch-size",
    "p": "params",
    "vs": "validation-source",
    "vt": "validation-target",
    "q": "quiet",
    "qsw": "quiet-secondary-workers",
    "sf": "source-factors",
    "tf": "target-factors",
    "sfc": "source-factors-combine",
    "tfc": "target-factors-combine",
    "vsf": "validation-source-factors",
    "vtf": "validation-target-factors",
}
_OF_THE_SHARDS = ("output", "seed")  # Flags of sockeye-prepare-data that mean another thing to sockeye-train.
_ACTIVATIONS = {"relu": "relu", "swish1": "swish", "gelu": "gelu"}
_UNITS = {"word": "words", "max-word": "words with padding", "sentence": "sentences"}
_SCHEDULES = {
    "plateau-reduce": "plateau",
    "inv-sqrt-decay": "inverse-sqrt",
    "linear-decay": "polynomial",
    "none": "constant",
}
_PRECISIONS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_MIXED = {"amp": "fp16", "apex-amp": "fp16", "deepspeed-fp16": "fp16", "deepspeed-bf16": "bf16"}
_LACKING = {
    "source-factors target-factors validation-*-factors *-factor-vocabs": "padless has no factors",
    "params allow-missing-params ignore-extra-params fixed-param-*": "Sockeye's weights are not read, so all weights "
    "start at random and are trained",
    "transformer-feed-forward-use-glu lhuc end-of-prepending-tag transformer-block-prepended-cross-attention "
    "clamp-to-dtype": "the layers are a plain transformer's",
    "length-task neural-vocab-selection*": "the loss is that of the translation alone",
    "min-samples min-updates min-num-epochs checkpoint-improvement-threshold": "--early-stopping counts from the "
    "start, and any gain is one",
    "cache-last-best-params keep-initializations": "the best model is kept, and `padless export` averages checkpoints",
    "dry-run": "`padless inspect` shows a run without training it",
    "no-bucketing bucket-scaling": "nothing is padded, so there are no buckets",
    "use-cpu device-id env": "padless takes a GPU where there is one. See --device",
    "overwrite-output": "the same command resumes a run",
    "momentum": "it belongs to sgd",
}
_REASONS = LAUNCHER | {
    "bucket-width batch-sentences-multiple-of pad-vocab-to-multiple-of": "nothing is padded, so there are no buckets "
    "and no filler",
    "prepared-data": "its shards are not read, and it has no args.yaml. Add the command of sockeye-prepare-data",
    "shards-* num-samples-per-shard min-num-shards max-processes": "padless prepares a store of its own",
    "quiet* loglevel* log-level no-logfile": LOGGED,
    "num-embed": "embeddings are as wide as the model",
    "tf32": "it is left as torch sets it",
    "*-factors-* length-task-* bow-task-* cache-* stop-training-on-decoder-failure": "they tune what padless lacks",
    "optimizer-betas optimizer-eps": "they belong to adam",
    "learning-rate-reduce-* no-reload-on-learning-rate-reduce": "they belong to plateau-reduce",
    "validation-target optimized-metric decode-and-evaluate max-num-checkpoint-not-improved": "there is no "
    "validation-source",
}


def convert(words: Sequence[str]) -> Imported:
    """Return our YAML's content, and what could not be carried over."""
    given = _read(words)
    flags: dict[str, Any] = {"task": "translation", "model": "transformer-base", "seed": given.number("seed", 1)}
    flags |= _data(given) | _vocabulary(given) | _step(given) | _updates(given) | _validation(given)
    flags |= {"model_config": _model(given) | toolkits.positions(flags["max_length"]), "out": given.text("output")}
    flags |= _length(given, flags) | _checkpoints(given) | {"gpu_precision": _precision(given)}
    if flags["schedule"] == "plateau" and not flags.get("metrics"):
        given.notes.append("the plateau schedule needs held-out data. Give `train` --eval-source and --eval-target.")
    given.notes.append(
        "attention has biases and the output layer none, and the decoder starts from zeros, not from <s>."
    )
    return given.imported(flags, _REASONS, _LACKING)


def _read(words: Sequence[str]) -> Settings:
    """Return the settings. Those with which the data was prepared come before sockeye-train's, as in Sockeye."""
    command = read_command("sockeye", _USAGE, words, _SHORT)
    values: dict[str, Any] = {}
    for file in command.files:
        values |= saved_flags(file)
    values |= command.flags
    preparing = command.preparing
    saved = Path(str(values.get("prepared-data", "")), "args.yaml")
    if "prepared-data" in values and "source" not in values | preparing and saved.is_file():
        preparing = saved_flags(saved) | preparing
    for key, value in preparing.items():
        if key in _OF_THE_SHARDS:
            values[f"shards-{key}"] = value
            continue
        if key in command.flags and str(command.flags[key]) != str(value):
            command.notes.append(not_carried(f"{key} {command.flags[key]}", f"the data was prepared with {value}"))
        values[key] = value
    values.pop("config", None)  # A saved file names the one that it was made from, and holds all its values.
    return Settings("sockeye", values, command.notes)


def _sides(given: Settings, key: str, default: object) -> list[str]:
    """Return the encoder's value and the decoder's, which a colon parts. One alone serves for both."""
    words = [word for value in given.many(key, default) for word in str(value).split(":")]
    if len(words) not in (1, 2):
        raise given.bad(key, "one value, or two such as 6:3")
    return [words[0], words[-1]]


def _numbers(given: Settings, key: str, default: object) -> list[Any]:
    return [given.as_number(key, word) for word in _sides(given, key, default)]


def _for_both(given: Settings, key: str, sides: Sequence[Value], chosen: Value) -> Value:
    """Return the `chosen` of two values, where padless has one for both sides."""
    if sides[0] != sides[1]:
        given.lose(f"{key} {sides[0]}:{sides[1]}", f"padless has one value for both sides, which is {chosen}")
    return chosen


def _larger(given: Settings, key: str, default: float) -> Any:
    sides = _numbers(given, key, default)
    return _for_both(given, key, sides, max(sides))


def _encoder_value(given: Settings, key: str, default: str) -> str:
    sides = _sides(given, key, default)
    return _for_both(given, key, sides, sides[0])


def _data(given: Settings) -> dict[str, Any]:
    flags: dict[str, Any] = {side: given.text(side) for side in ("source", "target")}
    if flags["source"]:
        given.get("prepared-data")
    if given.text("validation-source"):
        flags |= {f"eval_{side}": given.text(f"validation-{side}") for side in ("source", "target")}
    return flags | {"max_length": 1 + _larger(given, "max-seq-len", 95)}  # Ours counts the end token.


def _ties(given: Settings) -> str:
    return given.choice("weight-tying-type", ("src_trg_softmax", "src_trg", "trg_softmax", "none"), "src_trg_softmax")


def _vocabulary(given: Settings) -> dict[str, Any]:
    is_shared = given.is_on("shared-vocab") or "src_trg" in _ties(given)
    flags: dict[str, Any] = {"pretokenized": True, "separate_vocabs": not is_shared}
    if not is_shared:
        toolkits.say_separate_vocabs(given)
    if max(_numbers(given, "word-min-count", 1)) > 1:
        given.lose("word-min-count", "a vocabulary is limited by its size alone. See --vocab-size")
    files = [given.text(f"{side}-vocab") for side in ("source", "target")]
    sizes = _numbers(given, "num-words", 0)
    if all(files) or (any(files) and is_shared):
        if any(sizes):
            given.lose("num-words", "the vocabulary's file is used whole, as in Sockeye")
        return flags | {"vocabs": list(dict.fromkeys(filter(None, files)))}
    if any(files):
        given.lose(f"the vocabulary {''.join(files)}", "the other side has none, so both are made from the data")
    words = _for_both(given, "num-words", sizes, max(sizes) if all(sizes) else 0)
    return flags | {"vocab_size": words + 3 if words else toolkits.EVERY_WORD}


def _model(given: Settings) -> dict[str, Any]:
    for key in ("encoder", "decoder"):
        given.nearest(key, ["transformer"], "transformer")
    given.nearest("transformer-positional-embedding-type", ["fixed"], "fixed")
    before = _encoder_value(given, "transformer-preprocess", "n")
    after = _encoder_value(given, "transformer-postprocess", "dr")
    config = toolkits.sublayers(given, before, after, float(_larger(given, "transformer-dropout-prepost", 0.1)))
    ties = _ties(given)
    config |= toolkits.tables(
        given,
        f"weight-tying-type {ties}",
        ties_source="src" in ties,
        ties_output="softmax" in ties,
        is_pre_norm=config["normalize_before"],
    )
    config["d_model"] = _larger(given, "transformer-model-size", 512)
    for name, key, default in (
        ("layers", "num-layers", 6),
        ("attention_heads", "transformer-attention-heads", 8),
        ("ffn_dim", "transformer-feed-forward-num-hidden", 2048),
    ):
        config[f"encoder_{name}"], config[f"decoder_{name}"] = _numbers(given, key, default)
    key = "transformer-activation-type"
    return config | {
        "activation_function": _ACTIVATIONS[given.standing_in(key, _encoder_value(given, key, "relu"), _ACTIVATIONS)],
        "attention_dropout": float(_larger(given, "transformer-dropout-attention", 0.1)),
        "activation_dropout": float(_larger(given, "transformer-dropout-act", 0.1)),
        "embedding_dropout": float(_larger(given, "embed-dropout", 0)),
    }


def _precision(given: Settings) -> str:
    mixed = [precision for key, precision in _MIXED.items() if given.is_on(key)]
    stated = _PRECISIONS[given.choice("dtype", _PRECISIONS, "float32")]
    if stated != "fp32":
        given.lose("dtype", "it sets the arithmetic, and the weights are trained in fp32")
    return mixed[0] if mixed else stated


def _step(given: Settings) -> dict[str, Any]:
    size = given.whole("batch-size", 4096)
    interval = given.whole("update-interval", 1)
    started = processes(given)
    is_guess = given.is_on("dist") and not started
    devices = started or (2 if is_guess else 1)
    unit = _UNITS[given.choice("batch-type", _UNITS, "word")]
    total = size * interval * devices
    reckoning = f"{size:,} {unit} x {interval} (--update-interval) x {devices} (devices)"
    if is_guess:
        reckoning += f". Each device adds {size * interval:,}; --dist does not say how many, so add --nproc_per_node N"
    if unit == "sentences":
        words = toolkits.WORDS_IN_A_SENTENCE
        toolkits.say_step(given, total * words, f"{words} (a guess) x {reckoning}", is_estimate=True)
        return {"step_examples": total}
    toolkits.say_step(given, total, reckoning, is_estimate=is_guess or unit != "words")
    return {"step_tokens": total}


def _updates(given: Settings) -> dict[str, Any]:
    given.nearest("label-smoothing-impl", ("mxnet", "torch"), "mxnet")
    flags = _optimizer(given) | _schedule(given) | {"label_smoothing": given.number("label-smoothing", 0.1)}
    limit = given.number("gradient-clipping-threshold", 1)  # A negative one turns clipping off.
    kind = given.text("gradient-clipping-type", "none")
    is_clipped = limit >= 0 and given.standing_in("gradient-clipping-type", kind, ("none", "norm")) == "norm"
    return flags | {"clip_norm": limit if is_clipped else 0}


def _optimizer(given: Settings) -> dict[str, Any]:
    decay = given.number("weight-decay")
    if given.nearest("optimizer", ("adam", "sgd"), "adam") == "sgd":
        flags = {"optimizer": "momentum", "momentum": given.number("momentum"), "weight_decay": decay}
        return flags | {"decay_filter": EVERY_WEIGHT_DECAYS if decay else None}
    if decay:
        given.lose("weight-decay", "it joins the gradient in Sockeye, and ours is AdamW's, so there is none")
    betas = _numbers(given, "optimizer-betas", (0.9, 0.999))
    return {"betas": betas, "eps": given.number("optimizer-eps", 1e-8), "weight_decay": 0}


def _schedule(given: Settings) -> dict[str, Any]:
    learning_rate = given.number("initial-learning-rate", 2e-4)
    warmup = given.number("learning-rate-warmup")
    schedule = _SCHEDULES[given.nearest("learning-rate-scheduler-type", _SCHEDULES, "plateau-reduce")]
    flags = {"lr": learning_rate, "warmup_steps": warmup, "schedule": schedule}
    if schedule == "inverse-sqrt":  # Sockeye divides by the root of the step from the start.
        flags["lr"] = learning_rate / math.sqrt(max(1, warmup))
    elif schedule == "polynomial":
        flags["decay_steps"] = given.number("max-updates") or None
        if warmup:
            given.notes.append("the learning rate begins to fall after the warm-up; Sockeye's falls during it too.")
    elif schedule == "plateau":
        flags["plateau_factor"] = given.number("learning-rate-reduce-factor", 0.9)
        flags["plateau_patience"] = given.number("learning-rate-reduce-num-not-improved", 8)
        if not given.is_on("no-reload-on-learning-rate-reduce"):
            given.lose("reloading on a plateau", "the learning rate falls, but the best weights are not loaded again")
    elif warmup:
        given.lose("learning-rate-warmup", "Sockeye has none without a scheduler")
        flags["warmup_steps"] = 0
    return flags


def _length(given: Settings, flags: dict[str, Any]) -> dict[str, Any]:
    steps = [given.number("max-updates"), given.number("max-checkpoints") * given.whole("checkpoint-interval", 4000)]
    samples = given.number("max-samples")
    if samples and "step_examples" in flags:
        steps.append(math.ceil(samples / flags["step_examples"]))
    elif samples:
        steps.append(math.ceil(samples * toolkits.WORDS_IN_A_SENTENCE / flags["step_tokens"]))
        given.notes.append(
            f"max-samples is about {steps[-1]:,} steps, at {toolkits.WORDS_IN_A_SENTENCE} words a sentence."
        )
    return toolkits.ending(given, [given.number("max-num-epochs")], steps)


def _checkpoints(given: Settings) -> dict[str, Any]:
    every = given.whole("checkpoint-interval", 4000)
    kept = given.number("keep-last-params", -1)
    seconds = given.number("max-seconds")
    flags = {"save_every": every, "time_limit": f"{seconds}s" if seconds else None}
    return flags | ({"keep_last": kept} if kept > 0 else {"keep_every": every})


def _validation(given: Settings) -> dict[str, Any]:
    if not given.text("validation-source"):
        return {}
    metric = given.nearest("optimized-metric", ("perplexity", "accuracy", "bleu", "chrf"), "perplexity")
    metrics = [metric]
    sample = given.number("decode-and-evaluate", 500)
    if sample:
        metrics += ["bleu", "chrf"]
    if sample > 0:
        given.lose(f"decode-and-evaluate {sample}", "all held-out lines are translated, not a sample of them")
    return {
        "metrics": list(dict.fromkeys(metrics)),
        "select": metric,
        "eval_every": given.whole("checkpoint-interval", 4000),
        "early_stopping": given.number("max-num-checkpoint-not-improved") or None,
        "beam_size": 5,
    }
