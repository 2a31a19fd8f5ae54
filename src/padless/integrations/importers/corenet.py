"""CoreNet's configuration of a language model's training, with its defaults for what is left out."""

import math
import re
from collections.abc import Sequence
from typing import Any

from padless.errors import UserError, naming
from padless.integrations.importers.command import read_command, saved_flags
from padless.integrations.importers.settings import EVERY_WEIGHT_DECAYS, LOGGED, Imported, Settings, not_carried

_USAGE = "Give CoreNet's YAML file, and any flags of corenet-train, such as --ddp.world-size 8."
_DATA = "dataset.language-modeling."
_LOSS = "loss.language-modeling.cross-entropy."
_SENTENCEPIECE = "text-tokenizer.sentence-piece."
_FILE_ID = re.compile(r"\{file_id(?::(?:0(\d+))?d?)?\}")
_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_LACKING = {
    "common.finetune* common.resume model.*.pretrained model.resume-exclude-scopes": "CoreNet's checkpoints are not "
    "read. Give --model the weights in transformers' format",
    "model.freeze-modules": "all weights are trained, or with LoRA the adapters alone",
    "ema.enable": "no average of the weights is kept. See --smoothing",
    "optim.*.amsgrad optim.sgd.nesterov": "padless has the plain optimizer",
    f"{_SENTENCEPIECE}enable-nfc-normalization": "text is tokenized as it is, with no repair by ftfy",
    "common.accum-after-epoch": "every step has the same size",
    "fsdp.cpu-offload": "weights stay on the device",
    "dataset.root-*": "the data-info lists name the files",
}
_REASONS = {
    "model.language-modeling model.rename-scopes-map model.ignore-missing-scopes": "the model is the one that you give "
    "--model",
    "taskname common.log-freq common.logs-loc common.*-logging stats": LOGGED,
    "common.auto-resume *.data-state*": "the same command resumes a run, from the place in its last checkpoint",
    "common.save-all-checkpoints common.k-best-checkpoints": "see --keep-last and --keep-every",
    "common.eval-every-k-iterations dataset.disable-val *.val-data-info": "validation is off, or has no files",
    "dataset.workers dataset.*-workers dataset.pin-memory dataset.prefetch-factor dataset.*-batch-size0 "
    "*.reader-chunk-size": "data is prepared once and read ahead, and padless measures what fits",
    "*.test-data-info": "give those files to `padless eval`",
    f"{_LOSS}ignore-index": "nothing is padded",
    "scheduler.warmup-init-lr": "the learning rate rises from zero",
    "ddp fsdp": "start `padless train` with torchrun, and see --shard",
    "text-tokenizer": "the tokenizer is the one that you give --tokenizer",
}


def convert(words: Sequence[str]) -> Imported:
    """Return our YAML's content, and what could not be carried over."""
    given = _read(words)
    if given.text("dataset.category") != "language_modeling":
        raise given.bad("dataset.category", "the configuration of a job in language_modeling, which padless trains")
    flags = _data(given) | _plan(given) | _loss(given) | _optimizer(given) | _schedule(given) | _machine(given)
    flags |= _lora(given) | {"seed": given.number("common.seed"), "clip_norm": given.number("common.grad-clip")}
    flags["out"] = f"{given.text('common.results-loc', 'results')}/{given.text('common.run-label', 'run_1')}"
    flags["keep_every"] = given.number("common.save-interval-freq") or None
    _say_model(given, flags)
    return given.imported(flags, _REASONS, _LACKING)


def _read(words: Sequence[str]) -> Settings:
    """Return the settings. As in CoreNet, the file comes before flags, and --common.override-kwargs before both."""
    command = read_command("corenet", _USAGE, words, {"common.config-file": "config"})
    if len(command.files) != 1:
        raise UserError(f"corenet: {len(command.files)} configurations are named. {_USAGE}")
    # An anchor's value is carried over, or listed, where it is used.
    saved = {key: value for key, value in saved_flags(command.files[0]).items() if not key.startswith("-anchor-")}
    flags = Settings("corenet", command.flags)
    overrides = {}
    for word in flags.many("common.override-kwargs"):
        key, equals, value = str(word).partition("=")
        if not equals:
            raise flags.bad("common.override-kwargs", "words such as scheduler.max_iterations=100")
        overrides[key.replace("_", "-")] = value
    command.flags.pop("common.override-kwargs", None)
    for key in sorted(command.flags.keys() & saved.keys()):
        command.notes.append(
            not_carried(f"--{key}", "the file sets it too, and comes first. Use --common.override-kwargs")
        )
    return Settings(str(command.files[0]), command.flags | saved | overrides, command.notes)


def _say_model(given: Settings, flags: dict[str, Any]) -> None:
    """Note the flags that name a model, since CoreNet's are its own code. --model clears a YAML's `model` section."""
    wanted = ["--model NAME"]
    has_weights = any(given.values.get(key) for key in ("common.finetune", "model.language-modeling.pretrained"))
    if not has_weights and "lora_rank" not in flags:
        wanted.append("--from-scratch")
    if given.text(f"{_SENTENCEPIECE}model-path"):
        wanted.append(f"--tokenizer {given.text(f'{_SENTENCEPIECE}model-path')}")
    if not (flags.get("data") or flags.get("sources")):
        wanted.append("--data FILES")
    name = given.text("model.language-modeling.general-gpt.model-name", "the model")
    given.notes.insert(0, not_carried(name, f"it is CoreNet's own code. Give `padless train` {' '.join(wanted)}"))
    added = [given.is_on(f"{_SENTENCEPIECE}append-{end}-token") for end in ("sot", "eot")]
    if not all(added):
        given.lose(
            "a text without a start or end token", "a document gets the end token, and the tokenizer's start token"
        )


def _data(given: Settings) -> dict[str, Any]:
    flags = {
        "max_length": given.whole(f"{_DATA}sequence-length", 2048) + 1,  # The last token is only a target.
        "min_tokens": given.number(f"{_DATA}min-tokens-per-text"),
        "min_characters": given.number(f"{_DATA}min-characters-per-text"),
        "shuffle": given.is_on(f"{_DATA}shuffle-data"),
    }
    if given.number(f"{_DATA}random-seed", given.number("common.seed")) != given.number("common.seed"):
        given.lose(f"{_DATA}random-seed", "common.seed orders the data too")
    if given.text("dataset.name", "general_lm") != "general_lm":
        given.lose(f"dataset.name {given.text('dataset.name')}", "it is CoreNet's own code. Give its files to --data")
        return flags
    words = given.number(f"{_DATA}general-lm.document-split-size", 2048)
    given.lose(
        f"document-split-size {words}",
        "a long document is split at --max-length and trained whole, where CoreNet cuts each part short. The filters "
        "judge whole documents, and a shuffle is of documents, not of files",
    )
    files = _files(given, "train")
    held_out = {} if given.is_on("dataset.disable-val") else _files(given, "val")
    # Sources name their own fields, so --text-field is then left to the held-out files.
    fields = files if len(files) == 1 else held_out
    field = next(iter(fields), None)
    if len(files) > 1:
        flags["sources"] = [{"name": key, "data": paths, "text_field": key} for key, paths in files.items()]
    else:
        flags["data"] = files.get(field or "")
    for key in sorted(held_out.keys() - {field}):
        given.lose(f"val-data-info with text_key {key}", f"held-out files are read by one field, which is {field}")
    if held_out.get(field or ""):
        flags["eval_data"] = held_out[field or ""]
        flags["eval_every"] = given.number("common.eval-every-k-iterations") or None
    return flags | {"text_field": field}


def _files(given: Settings, split: str) -> dict[str, list[str]]:
    """Return the paths of a split for each field that holds text."""
    key = f"{_DATA}general-lm.{split}-data-info"
    files: dict[str, list[str]] = {}
    for number, entry in enumerate(given.many(key), 1):
        if not isinstance(entry, dict):
            raise given.bad(key, "a list of entries with file_name, text_key and file_id_range, in the YAML file")
        with naming(f"{given.place}: {key}"):
            info = Settings(f"entry {number}", entry)
            paths = files.setdefault(str(info["text_key"]), [])
            if info.get("file_name"):
                paths.append(_numbered(info))
        if "file_name" not in entry:
            given.lose(f"entry {number} of {split}-data-info", "it has no file_name")
        for other in sorted(map(str, entry.keys() - {"file_name", "text_key", "file_id_range"})):
            given.lose(f"{other} in {split}-data-info", "CoreNet does not read it either")
    return {field: paths for field, paths in files.items() if paths or len(files) == 1}


def _numbered(info: Settings) -> str:
    """Return the entry's `file_name` with its numbers in braces, as in part-{0000..0127}.parquet."""
    name = info.text("file_name")
    if "{" not in name:
        return name
    numbers = [info.as_number("file_id_range", number) for number in info.many("file_id_range")]
    if len(numbers) != 2 or not all(isinstance(number, int) for number in numbers) or not 0 <= numbers[0] < numbers[1]:
        raise info.bad("file_id_range", "the first number, and the one after the last, such as [0, 128]")
    if len(_FILE_ID.findall(name)) != 1 or name.count("{") != 1:
        raise info.bad("file_name", "a name with one {file_id}, or one such as {file_id:05d}")
    first, end = numbers
    digits = _FILE_ID.findall(name)[0] or 1
    return _FILE_ID.sub(f"{{{first:0{digits}}..{end - 1:0{digits}}}}", name)


def _plan(given: Settings) -> dict[str, Any]:
    batch = given.whole("dataset.train-batch-size0", 128)
    accumulation = given.whole("common.accum-freq", 1)
    devices = given.whole("ddp.world-size", -1, least=-1)
    if devices < 1:
        given.lose("the number of GPUs", "it is not stated, so a step is sized for one. Add --ddp.world-size N")
        devices = 1
    examples = batch * devices * accumulation
    given.notes.append(
        f"a step has {batch} (batch) x {devices} (devices) x {accumulation} (accumulation) sequences, on any number "
        "of ranks. For a corpus too large to prepare, add --stream and --step-tokens."
    )
    if accumulation > 1 and given.number("common.grad-clip"):
        given.notes.append(
            "the gradient that is clipped is the step's mean; CoreNet's is the sum over its accumulation."
        )
    if given.is_on("scheduler.is-iteration-based"):
        return {"step_examples": examples, "steps": given.whole("scheduler.max-iterations")}
    steps = given.number("scheduler.max-iterations") or None
    return {"step_examples": examples, "epochs": given.whole("scheduler.max-epochs"), "steps": steps}


def _loss(given: Settings) -> dict[str, Any]:
    given.nearest("loss.category", ["language_modeling"], "language_modeling")
    given.nearest("loss.language-modeling.name", ["cross_entropy"], "cross_entropy")
    z_loss = given.number(f"{_LOSS}z-loss-eps", 1e-4)
    return {
        "z_loss": z_loss if given.is_on(f"{_LOSS}use-z-loss") else 0,
        "label_smoothing": given.number(f"{_LOSS}label-smoothing"),
    }


def _optimizer(given: Settings) -> dict[str, Any]:
    name = given.nearest("optim.name", ("adamw", "adam", "sgd"), "sgd")
    decay = given.number("optim.weight-decay", 4e-5)
    if name == "adam" and decay:
        given.lose("optim.weight-decay", "it joins the gradient in adam, and ours is AdamW's, so there is none")
        decay = 0
    flags = {"weight_decay": decay}
    if not given.is_on("optim.no-decay-bn-filter-bias") and decay:
        flags["decay_filter"] = EVERY_WEIGHT_DECAYS
    if name == "sgd":
        return flags | {"optimizer": "momentum", "momentum": given.number("optim.sgd.momentum", 0.9)}
    betas = [given.number(f"optim.{name}.beta1", 0.9), given.number(f"optim.{name}.beta2", 0.98)]
    return flags | {"betas": betas, "eps": given.number(f"optim.{name}.eps", 1e-8)}


def _schedule(given: Settings) -> dict[str, Any]:
    name = given.nearest("scheduler.name", ("cosine", "polynomial", "fixed"), "cosine")
    flags = {"warmup_steps": max(0, given.number("scheduler.warmup-iterations"))}
    if name == "fixed":
        return flags | {
            "schedule": "constant",
            "lr": given["scheduler.fixed.lr"],
        }
    if not given.is_on("scheduler.is-iteration-based"):
        given.notes.append("the learning rate falls at every step; CoreNet's falls once an epoch.")
    if name == "polynomial":
        if flags["warmup_steps"]:
            given.notes.append(
                "the learning rate's fall is counted from the first step; CoreNet's from the end of the warm-up."
            )
        return flags | {
            "schedule": "polynomial",
            "lr": given.number("scheduler.polynomial.start-lr", 0.1),
            "end_lr": given.number("scheduler.polynomial.end-lr"),
            "power": given.number("scheduler.polynomial.power", 0.9),
        }
    peak = given.number("scheduler.cosine.max-lr", 0.1)
    last = given.number("scheduler.cosine.min-lr", 1e-5)
    if not math.isclose(last, peak / 10):
        given.lose(f"scheduler.cosine.min-lr {last}", f"our cosine ends at a tenth of the peak, {peak / 10:g}")
    return flags | {"schedule": "cosine", "lr": peak}


def _machine(given: Settings) -> dict[str, Any]:
    pipeline = given.nearest("train-eval-pipeline.name", ("default", "fsdp_train_eval_pipeline"), "default")
    is_sharded = pipeline != "default"
    if is_sharded:
        dtype = given.choice("fsdp.parameter-datatype", _PRECISIONS, "bfloat16")
    else:
        mixed = given.choice("common.mixed-precision-dtype", _PRECISIONS, "float16")
        dtype = mixed if given.is_on("common.mixed-precision") else "float32"
    return {
        "gpu_precision": _PRECISIONS[dtype],
        "shard": is_sharded or None,
        "activation_checkpointing": given.is_on("model.activation-checkpointing") or None,
    }


def _lora(given: Settings) -> dict[str, Any]:
    if not given.is_on("model.lora.use-lora"):
        return {}
    entry = next(iter(given.many("model.lora.config")), None)
    if not isinstance(entry, dict) or not isinstance(entry.get("params"), dict):
        raise given.bad("model.lora.config", "a list of entries with `params`")
    params = Settings(f"{given.place}: model.lora.config", entry["params"])
    given.lose(
        "model.lora.config",
        "plain LoRA adapts every linear layer, and no embedding, with the first entry's rank, alpha and dropout",
    )
    return {
        "lora_rank": params.whole("r"),
        "lora_alpha": params.number("lora_alpha", 1),
        "lora_dropout": params.number("lora_dropout"),
    }
