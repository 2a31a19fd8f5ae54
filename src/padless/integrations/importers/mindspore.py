"""The `pretrain_config.yaml` of MindSpore's BERT recipe, with its command line."""

import glob
import re
from collections.abc import Sequence
from itertools import dropwhile
from pathlib import Path, PurePosixPath
from typing import Any

from padless.config.arguments import Parser
from padless.errors import UserError
from padless.integrations.importers.settings import EVERY_WEIGHT_DECAYS, Imported, Settings, flattened, yaml_documents

_PRESETS = {"base": "bert-base", "nezha": "bert-large", "large": "bert-large", "large_boost": "bert-large-boost"}
_TOKENIZERS = {21128: "google-bert/bert-base-chinese", 30522: "google-bert/bert-base-uncased"}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "type_vocab_size",
    "max_position_embeddings",
    "hidden_dropout_prob",
    "attention_probs_dropout_prob",
    "initializer_range",
)
_ACTIVATIONS = {"gelu": "gelu_pytorch_tanh", "fast_gelu": "quick_gelu", "relu": "relu", "tanh": "tanh"}
_TYPES = {"mstype.float32": "fp32", "mstype.float16": "fp16", "mstype.bfloat16": "bf16"}
_MOMENTS = {
    "lr": "learning_rate",
    "end_lr": "end_learning_rate",
    "power": "power",
    "weight_decay": "weight_decay",
    "eps": "eps",
    "warmup_steps": "warmup_steps",
    "decay_filter": "decay_filter",
}
_SCALING = {"loss_scale": "loss_scale_value", "loss_scale_factor": "scale_factor", "loss_scale_window": "scale_window"}
_POLYNOMIAL = {"schedule": "polynomial", "betas": [0.9, 0.999]}
# For each: what it does not state, and our flags for the keys of its block.
_OPTIMIZERS: dict[str, tuple[dict[str, Any], dict[str, str]]] = {
    "AdamWeightDecay": ({"optimizer": "adamw", "bias_correction": False, **_POLYNOMIAL}, _MOMENTS),
    "Lamb": ({"optimizer": "lamb", **_POLYNOMIAL}, _MOMENTS),
    "Momentum": (
        {"optimizer": "momentum", "schedule": "constant", "warmup_steps": 0},
        {"lr": "learning_rate", "momentum": "momentum"},
    ),
    "Thor": (
        {"optimizer": "thor", "schedule": "polynomial", "warmup_steps": 0},
        {
            "lr": "lr_max",
            "end_lr": "lr_min",
            "power": "lr_power",
            "decay_steps": "lr_total_steps",
            "damping": "damping_max",
            "end_damping": "damping_min",
            "damping_steps": "damping_total_steps",
            "refresh_every": "frequency",
            "damping_power": "damping_power",
            "momentum": "momentum",
            "weight_decay": "weight_decay",
        },
    ),
}
_REASONS = {
    "device_id": "torchrun gives each rank its device, and CUDA_VISIBLE_DEVICES chooses among them",
    "enable_data_sink data_sink_steps": "data is always read ahead of the device, and every step is logged",
    "allreduce_post_accumulation": "gradients are reduced once a step, which gives the same result either way",
    "schema_dir schema_file": "TFRecord files are read without a schema",
    "bucket_list": "nothing is padded, so there are no buckets",
    "eval_data_dir": "train_with_eval is false",
    "eval_samples": "held-out data is scored before and after training. See --eval-every",
    "finetune_ckpt eval_ckpt": "to score it, give it to `padless eval --task masked --next-sentence --weights`",
    "data_path output_path load_path": "they are ModelArts' local copies, and padless keeps its own under --cache-dir",
    "Thor.loss_scale": "it serves Thor when enable_lossscale is false",
    "loss_scale_value scale_factor scale_window": "enable_lossscale is false",
    "save_checkpoint_steps save_checkpoint_num": "enable_save_ckpt is false",
}
_LACKING = {"num_samples": "every record is read. See --steps"}


def convert(words: Sequence[str]) -> Imported:
    """Return our YAML's content, and what could not be carried over."""
    recipe = _read(words)
    network = recipe.choice("bert_network", _PRESETS)
    optimizer = recipe.choice("optimizer", _OPTIMIZERS)
    if recipe.get("description", "run_pretrain") != "run_pretrain":
        raise UserError(f"{recipe.place}: describes {recipe['description']}. Give the recipe of run_pretrain.")
    flags: dict[str, Any] = {"task": "masked", "next_sentence": True}
    flags["profile"] = recipe.is_on("enable_profiling") or None
    flags |= _model(recipe, network) | _plan(recipe, network) | _updates(recipe, optimizer) | _places(recipe)
    if recipe.is_on("enable_save_ckpt"):
        flags |= {"save_every": recipe["save_checkpoint_steps"], "keep_last": recipe["save_checkpoint_num"]}
    else:
        flags["keep_last"] = 0
    if flags["steps"] and recipe.as_number(f"{optimizer}.warmup_steps", flags["warmup_steps"]) > flags["steps"]:
        recipe.notes.append(f"warm-up outlasts the run: {flags['warmup_steps']} steps of {flags['steps']}.")
    missing = [f"--{name}" for name in ("data", "out", "tokenizer") if not flags[name]]
    if missing:
        recipe.notes.append(f"give `padless train` {' and '.join(missing)}, which the recipe leaves open.")

    device = "padless has no Ascend back end, and" if recipe.values.get("device_target") == "Ascend" else "padless"
    reasons = _REASONS | {"device_target": f"{device} takes a GPU where there is one, or else the CPU"}
    reasons["batch_size"] = f"{network}_batch_size overwrites it, as in MindSpore. Set --{network}_batch_size"
    others = (f"{name}_batch_size {name}_net_cfg" for name in _PRESETS if name != network)
    reasons[" ".join(others)] = f"bert_network is {network}"
    reasons[" ".join(name for name in _OPTIMIZERS if name != optimizer)] = f"optimizer is {optimizer}"
    return recipe.imported(flags, reasons, _LACKING)


def _read(words: Sequence[str]) -> Settings:
    """Return the settings. The file's documents are values, help texts and choices; a key in a block is `block.key`."""
    parser = Parser("padless import mindspore", description=__doc__)
    parser.add_argument("file", metavar="CONFIG", help="pretrain_config.yaml; any of its keys may follow as a flag")
    words = _with_file_first(words)
    if not words or words[0].startswith("-"):
        parser.parse_args(words[:1])
    file = Path(words[0]).expanduser()
    values, helps, choices = [*yaml_documents(file), {}, {}][:3]
    flat = flattened(values)
    for key, value in flat.items():
        kind = type(value) if type(value) in (int, float) else str
        about = str(helps.get(key, "")).replace("%", "%%")
        parser.add_argument(f"--{key}", dest=key, type=kind, nargs="*" if isinstance(value, list) else None, help=about)
    flat |= {key: value for key, value in vars(parser.parse_args(words)).items() if key in flat and value is not None}
    flat |= {key: str(value).lower() for key, value in flat.items() if key in choices and isinstance(value, bool)}
    recipe = Settings(str(file), flat)
    for key, allowed in choices.items():
        if key in flat:
            recipe.among(key, flat[key], allowed if isinstance(allowed, list) else [allowed])
    return recipe


def _with_file_first(words: Sequence[str]) -> list[str]:
    """Return the words of a command as copied from a script: less the program, and with its --config_path first."""
    parser = Parser("padless import mindspore", add_help=False)
    parser.add_argument("--config_path")
    named, others = parser.parse_known_args([word for word in words if word != "--"])
    others = list(dropwhile(lambda word: re.fullmatch(r"(\S*/)?python[\d.]*|\S+\.py", word), others))
    return [named.config_path, *others] if named.config_path else others


def _model(recipe: Settings, network: str) -> dict[str, Any]:
    block = f"{network}_net_cfg."
    config = {name: recipe[block + name] for name in _SIZES}
    config["hidden_act"] = _ACTIVATIONS[recipe.nearest(block + "hidden_act", _ACTIVATIONS, "gelu")]
    if recipe.choice(block + "dtype", _TYPES) != "mstype.float32":
        recipe.lose(f"{block}dtype", "weights are trained in fp32, and saved in --save-dtype")
    precision = _TYPES[recipe.choice(block + "compute_type", _TYPES)]
    if precision != "fp32":
        recipe.notes.append(f"compute_type gives {precision} on a GPU. On a CPU it becomes fp32.")
    tokenizer = _TOKENIZERS.get(recipe.whole(block + "vocab_size"))
    if tokenizer:
        recipe.notes.append(f"the tokenizer is taken to be {tokenizer}, by its size. --tokenizer gives another.")
    name = "nezha" if recipe.is_on(block + "use_relative_positions") else _PRESETS[network]
    flags = {"model": name, "tokenizer": tokenizer, "model_config": config, "gpu_precision": precision}
    return flags | {"max_length": recipe[block + "seq_length"]}


def _plan(recipe: Settings, network: str) -> dict[str, Any]:
    batch = recipe.whole(f"{network}_batch_size" if f"{network}_batch_size" in recipe.values else "batch_size")
    devices = recipe.whole("device_num", 1)
    accumulation = recipe.whole("accumulation_steps", 1)
    note = (
        f"a step has {batch} (batch) x {devices} (devices) x {accumulation} (accumulation) examples, "
        "on any number of ranks."
    )
    if recipe.is_on("distribute"):
        note += " To distribute it, start it with torchrun."
    elif devices > 1:
        note += " With distribute false, MindSpore would use one device."
    recipe.notes.append(note)
    return {
        "step_examples": batch * devices * accumulation,
        "epochs": recipe["epoch_size"],
        "steps": max(0, recipe.whole("train_steps", -1, least=-1)) or None,
        "shuffle": recipe.is_on("do_shuffle"),
    }


def _updates(recipe: Settings, optimizer: str) -> dict[str, Any]:
    fixed, keys = _OPTIMIZERS[optimizer]
    flags = fixed | {flag: recipe[f"{optimizer}.{key}"] for flag, key in keys.items()}
    if "betas" in flags:
        flags["betas"] = [recipe.number(f"{optimizer}.beta1", 0.9), recipe.number(f"{optimizer}.beta2", 0.999)]
    if flags.get("decay_filter") == []:
        flags["decay_filter"] = EVERY_WEIGHT_DECAYS
    flags |= {"clip_norm": 1.0, "clip_by": "global" if recipe.is_on("enable_global_norm") else "tensor"}
    if recipe.is_on("enable_lossscale"):
        return flags | {flag: recipe[key] for flag, key in _SCALING.items()}
    return flags | {"loss_scale": recipe["Thor.loss_scale"] if optimizer == "Thor" else 1, "fixed_loss_scale": True}


def _places(recipe: Settings) -> dict[str, Any]:
    """Return the flags for the data, the held-out data, the run's folder and the weights to start from."""
    eval_data = recipe.get("data_file")
    if recipe.is_on("train_with_eval"):
        eval_data = _records(recipe, recipe.text("eval_data_dir")) or eval_data
    data = _place(recipe, "data_dir", "data_url", "data_path")
    out = _place(recipe, "save_checkpoint_path", "train_url", "output_path")
    weights = _place(recipe, "load_checkpoint_path", "checkpoint_url", "load_path")
    return {"eval_data": eval_data, "data": _records(recipe, data), "out": out, "weights": weights}


def _place(recipe: Settings, path_key: str, url_key: str, copy_key: str) -> str:
    """Return a path or a URL. padless reaches object stores itself, so a URL replaces ModelArts' local copy of it."""
    on_modelarts = recipe.is_on("enable_modelarts")
    path = str(recipe.get(path_key, ""))
    url = str(recipe.get(url_key, ""))
    if url and path and not on_modelarts:
        recipe.lose(url_key, f"enable_modelarts is False, so {path_key} is used")
        return path
    if not url and not on_modelarts:
        return path

    local_copy = str(recipe.get(copy_key, ""))
    is_obs = url.startswith("obs://")
    folder = "s3://" + url.removeprefix("obs://") if is_obs else url or local_copy
    inside = "" if path_key == "data_dir" else path.removeprefix(local_copy).strip("/")
    place = "/".join([folder.rstrip("/"), *PurePosixPath(inside).parts])
    if path_key == "load_checkpoint_path" and not place.endswith(".ckpt"):
        if url:
            recipe.lose(url_key, f"name its file in {path_key}")
        place = ""
    if is_obs:
        recipe.notes.append(f"{url_key} is reached through OBS's S3 interface. Point AWS_ENDPOINT_URL at that.")
    return place


def _records(recipe: Settings, folder: str) -> str:
    """Return a pattern for the folder's files that have the format in their name, as MindSpore reads no others."""
    formats = ["tfrecord", "mindrecord"]
    if "dataset_format" in recipe.values:
        formats = [recipe.choice("dataset_format", formats)]
    for name in formats:
        if folder and any(Path(folder).glob(f"*{name}*")):
            return str(Path(glob.escape(folder), f"*{name}*"))
    return folder
