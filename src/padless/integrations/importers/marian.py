"""The flags of `marian`, version 1.12, with its defaults for those that are left out."""

import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from padless.errors import UserError
from padless.integrations.importers import toolkits
from padless.integrations.importers.marian_clock import Clock
from padless.integrations.importers.marian_settings import LACKING, REASONS, read_settings
from padless.integrations.importers.settings import EVERY_WEIGHT_DECAYS, Imported, Settings

_METRICS = {
    "bleu": "bleu",
    "bleu-detok": "bleu",
    "chrf": "chrf",
    "translation": "command",
    "cross-entropy": "loss",
    "ce-mean-words": "loss",
    "perplexity": "perplexity",
}
_DEVICE_MEGABYTES = 24_000  # For an estimate, where the workspace is all of a device but so much.


def convert(words: Sequence[str]) -> Imported:
    """Return our YAML's content, and what could not be carried over."""
    given = read_settings(words)
    if given.text("type").startswith(("lm", "bert")):
        raise UserError(f"marian: type {given.text('type')} does not translate. Use `padless train` with its --task.")
    given.nearest("type", ["transformer"], "amun")
    flags: dict[str, Any] = {"task": "translation", "model": "transformer-base", "seed": given.number("seed")}
    flags |= _data(given)
    flags |= _vocabulary(given, flags)
    flags["model_config"] = _model(given) | toolkits.positions(flags["max_length"])
    is_half = given.many("precision")[:1] == ["float16"]
    flags["gpu_precision"] = "fp16" if given.is_on("fp16") or is_half else "fp32"
    flags["activation_checkpointing"] = given.is_on("gradient-checkpointing") or None
    size, tokens = _step(given, flags)
    clock = Clock(given, flags | size, tokens)
    flags |= size | _updates(given, clock) | _search(given) | _validation(given, clock) | _length(given, clock)
    flags["out"] = re.sub(r"\.(npz|bin)$", "", given.text("model", "model.npz"))
    flags["save_every"] = clock.steps("save-freq", 10000) or None
    if not given.is_on("overwrite"):
        flags["keep_every"] = flags["save_every"]
    bias = "" if given.is_on("output-omit-bias") else ", and the output layer has no bias"
    given.notes.append(f"positions are Sockeye's sinusoids, which differ slightly{bias}.")
    return given.imported(flags, REASONS, LACKING)


def _data(given: Settings) -> dict[str, Any]:
    flags: dict[str, Any] = {"max_length": given.whole("max-length", 50)}
    for prefix, key in (("", "train-sets"), ("eval_", "valid-sets")):
        files = ["-" if name == "stdin" else name for name in given.many(key)]
        if len(files) > 2:
            raise UserError(
                f"marian: {key} has {len(files)} files. padless trains on one source and one target: give two."
            )
        names = ("source", "target") if len(files) == 2 else ("data",)
        flags |= {prefix + name: file for name, file in zip(names, files, strict=False)}
    if given.is_on("tsv") or "data" in flags:
        flags |= {"data": flags.get("data", "-"), "format": "tsv", "literal_quotes": True}
    order = given.choice("shuffle", ("data", "batches", "none"), "data")
    if given.is_on("no-shuffle") or order == "none":
        flags["shuffle"] = False
    elif order == "batches":
        given.lose("shuffle batches", "all pairs are shuffled")
    return flags


def _vocabulary(given: Settings, data: dict[str, Any]) -> dict[str, Any]:
    beside = [_vocabulary_beside(data[side]) for side in ("source", "target") if side in data]
    vocabs = list(dict.fromkeys(given.many("vocabs") or beside))
    flags = {"pretokenized": not any(name.endswith(".spm") for name in vocabs), "separate_vocabs": len(vocabs) != 1}
    if flags["separate_vocabs"]:
        toolkits.say_separate_vocabs(given)
    if any(name.endswith(".fsv") for name in vocabs):
        given.lose("vocabs", "padless has no factors, so each word with its factors is one token")
    elif vocabs and all(Path(name).is_file() for name in vocabs):
        return flags | {"vocabs": vocabs}
    given.notes.append("a vocabulary's file is not here, so padless makes its own from the data.")
    sizes = {given.as_number("dim-vocabs", size) for size in given.many("dim-vocabs", 0)}
    if len(sizes) > 1:
        given.lose("dim-vocabs", "it differs between the sides, and the larger serves for both")
    largest = 0 if 0 in sizes else max(sizes)  # 0 is no limit.
    limits = [limit for limit in (largest, given.number("max-size")) if limit]
    size = min(limits, default=0)
    if not flags["pretokenized"]:
        return flags | {"vocab_size": size or 32000}
    return flags | {"vocab_size": size + 1 if size else toolkits.EVERY_WORD}  # Ours counts <pad>, which Marian lacks.


def _vocabulary_beside(file: str) -> str:
    """Return the vocabulary that Marian takes for a training file when none is named."""
    return f"{file}.json" if Path(f"{file}.json").is_file() else f"{file}.yml"


def _model(given: Settings) -> dict[str, Any]:
    before = given.text("transformer-preprocess")
    after = given.text("transformer-postprocess", "dan")
    config = toolkits.sublayers(given, before, after, float(given.number("transformer-dropout")))
    is_pre_norm = config["normalize_before"]
    if given.text("transformer-postprocess-emb", "d") != "d":
        given.lose("transformer-postprocess-emb", "dropout alone follows the embeddings")
    if given.text("transformer-postprocess-top") != ("n" if is_pre_norm else ""):
        given.lose("transformer-postprocess-top", "a pre-norm stack ends in a norm, and a post-norm one in nothing")
    given.nearest("transformer-decoder-autoreg", ["self-attention"], "self-attention")
    given.nearest("transformer-ffn-depth", ["2"], "2")
    if given.number("transformer-decoder-ffn-depth"):
        given.nearest("transformer-decoder-ffn-depth", ["2"], "2")
    ties_all = given.is_on("tied-embeddings-all")
    ties_source = given.is_on("tied-embeddings-src")
    ties_output = given.is_on("tied-embeddings")
    config |= toolkits.tables(
        given,
        "tied-embeddings-src" if ties_source else "tied-embeddings",
        ties_source=ties_all or ties_source,
        ties_output=ties_all or ties_output,
        is_pre_norm=is_pre_norm,
    )
    feed_forward = given.whole("transformer-dim-ffn", 2048)
    return config | {
        "d_model": given.whole("dim-emb", 512),
        "encoder_layers": given.whole("enc-depth", 1),
        "decoder_layers": given.whole("dec-depth", 1),
        "num_attention_heads": given.whole("transformer-heads", 8),
        "encoder_ffn_dim": feed_forward,
        "decoder_ffn_dim": given.whole("transformer-decoder-dim-ffn", 0, least=0) or feed_forward,
        "activation_function": given.nearest("transformer-ffn-activation", ("swish", "relu", "gelu"), "swish"),
        "attention_dropout": float(given.number("transformer-dropout-attention")),
        "activation_dropout": float(given.number("transformer-dropout-ffn")),
    }


def _step(given: Settings, flags: dict[str, Any]) -> tuple[dict[str, int], int]:
    """Return the flag for a step's size, and the target tokens in a step."""
    is_fitted = given.is_on("mini-batch-fit")
    is_synchronous = given.is_on("sync-sgd")
    devices = _devices(given)
    delay = given.number("optimizer-delay", 1)
    if not is_synchronous and devices > 1:
        given.notes.append("without --sync-sgd each device updates alone. padless is always synchronous.")
        devices = 1
    # With --sync-sgd, a batch of a stated size is split over the devices and the delay. A fitted one is each one's.
    times = 1 if is_synchronous and not is_fitted else devices * delay
    how = ", which any devices and delay share"
    if times != 1:
        how = f" x {devices} (devices) x {delay} (--optimizer-delay)"
    size = {}
    if is_fitted:
        batch = _fitting(given, flags)
        reckoning = f"{batch:,}{how}. --workspace is megabytes, not words, so this is a guess at what fits in it. "
        reckoning += "Marian's log has the true number: give that as --step-tokens"
    elif given.number("mini-batch-words"):
        batch = given.whole("mini-batch-words")
        reckoning = f"{batch:,} (--mini-batch-words, which counts source words){how}"
    else:
        sentences = given.whole("mini-batch", 64)
        size = {"step_examples": max(1, round(sentences * times))}
        batch = sentences * toolkits.WORDS_IN_A_SENTENCE
        reckoning = f"{sentences} sentences x {toolkits.WORDS_IN_A_SENTENCE} (a guess){how}"
    tokens = max(1, round(batch * times))
    toolkits.say_step(given, tokens, reckoning, is_estimate=True)
    return size or {"step_tokens": tokens}, tokens


def _devices(given: Settings) -> int:
    names = given.many("devices", [0])
    devices = given.whole("num-devices", 0, least=0) or len(names)
    if names == ["all"] and not given.number("num-devices"):
        given.lose("devices all", "their number is not known here, so a step is sized for one. Add --num-devices N")
    elif list(map(str, names)) != ["0"] or devices > 1:
        given.lose(
            "devices", "they size the step. torchrun starts the ranks, and CUDA_VISIBLE_DEVICES chooses the GPUs"
        )
    return devices


def _fitting(given: Settings, flags: dict[str, Any]) -> int:
    """Return a guess at the target tokens that fit in the workspace, by what the backward pass keeps for each."""
    megabytes = given.number("workspace", 2048)
    if megabytes < 0:
        given.lose(
            f"workspace {megabytes}", f"it depends on the device, which is taken to have {_DEVICE_MEGABYTES:,} MB"
        )
        megabytes += _DEVICE_MEGABYTES
    model = flags["model_config"]
    kept = 3 * min(flags.get("vocab_size", 32000), 32000)  # Three numbers for each logit.
    for side, widths in (("encoder", 16), ("decoder", 26)):
        kept += model[f"{side}_layers"] * (widths * model["d_model"] + 3 * model[f"{side}_ffn_dim"])
    number_bytes = 2 if flags["gpu_precision"] == "fp16" else 4
    return max(100, int(round(megabytes * 2**20 / kept / number_bytes, -2)))


def _updates(given: Settings, clock: Clock) -> dict[str, Any]:
    flags = _optimizer(given) | {"lr": given.number("learn-rate", 1e-4), "warmup_steps": clock.steps("lr-warmup")}
    flags["label_smoothing"] = given.number("label-smoothing")
    key = "lr-decay-inv-sqrt"
    decay, *start = (clock.as_steps(key, word) for word in given.many(key, 0))
    if decay:
        flags |= {"schedule": "inverse-sqrt", "decay_steps": decay}
    else:
        flags["schedule"] = "constant"
    if start not in ([], [decay]):
        given.lose(f"the second value of {key}", "the learning rate begins to fall at the first")
    limit = given.number("clip-norm", 1)
    flags["clip_norm"] = limit
    cost = given.text("cost-type", "ce-sum")
    if cost != "ce-mean-words" and (limit or "momentum" in flags):
        kind = "a summed loss" if cost == "ce-sum" else f"the cost {cost}"
        given.notes.append(
            f"Marian's gradient is that of {kind}, and ours that of the mean for each token. Adam all but undoes "
            "the difference, but --clip-norm cuts only spikes here, and plain SGD needs a higher --lr."
        )
    is_bare = given.get("exponential-smoothing") is True
    return flags | {"smoothing": 1e-4 if is_bare else given.number("exponential-smoothing") or None}


def _optimizer(given: Settings) -> dict[str, Any]:
    if given.nearest("optimizer", ("adam", "sgd"), "adam") == "sgd":
        return {"optimizer": "momentum", "momentum": 0}
    is_adam = given.text("optimizer", "adam") == "adam"
    words = given.many("optimizer-params") if is_adam else []
    values = [given.as_number("optimizer-params", word) for word in words]
    values += [0.9, 0.999, 1e-8, 0][len(values) :]
    beta1, beta2, eps, decay, *others = values
    if others:
        given.lose("the values of optimizer-params after the fourth", "Adam has only four here")
    flags = {"betas": [beta1, beta2], "eps": eps, "weight_decay": decay}
    return flags | {"decay_filter": EVERY_WEIGHT_DECAYS if decay else None}


def _length(given: Settings, clock: Clock) -> dict[str, Any]:
    epochs = [given.number("after-epochs")]
    steps = [given.number("after-batches")]
    for word in given.text("after", "0e").split(","):
        number, unit = clock.amount("after", word)
        if unit == "e":
            epochs.append(number)
        else:
            steps.append(clock.as_steps("after", word))
    return toolkits.ending(given, epochs, steps)


def _search(given: Settings) -> dict[str, Any]:
    factor = given.number("max-length-factor", 3)
    given.notes.append(
        f"a translation is cut at {factor} times its own source, and 5; Marian's at that of its batch's longest."
    )
    return {
        "beam_size": given.number("beam-size", 12),
        "length_factor": factor,
        "length_penalty": 1 if given.get("normalize") is True else given.number("normalize"),
        "batch_lines": given.number("valid-mini-batch", 32),
    }


def _validation(given: Settings, clock: Clock) -> dict[str, Any]:
    if not given.get("valid-sets"):
        return {}
    names = [str(name) for name in given.many("valid-metrics", "cross-entropy")]
    metrics = [_METRICS[given.standing_in("valid-metrics", name, _METRICS)] for name in names]
    command = _score_command(given) if "command" in metrics else None
    if not command:
        metrics = ["bleu" if metric == "command" else metric for metric in metrics]
    if "cross-entropy" in names:
        given.notes.append(
            "held-out loss is for each token, and Marian's cross-entropy for each sentence. They rank alike."
        )
    given.nearest("early-stopping-on", ["first"], "first")
    return {
        "metrics": list(dict.fromkeys(metrics)),
        "select": metrics[0],
        "score_command": command,
        "eval_every": clock.steps("valid-freq", 10000) or None,
        "early_stopping": given.number("early-stopping", 10) or None,
    }


def _score_command(given: Settings) -> str | None:
    """Return the validation script with its arguments, if it is a program here. It may be such as `bash score.sh`."""
    script = given.text("valid-script-path")
    program, *arguments = [script] if Path(script).is_file() else script.split() or [""]
    program_path = shutil.which(str(Path(program).absolute())) or shutil.which(program)
    if not program_path:
        given.lose(f"valid-script-path {script!r}", "it is no program here, so BLEU stands in")
        return None
    return shlex.join([program_path, *arguments, *given.many("valid-script-args")])
