"""Marian's settings as it would take them: files, aliases and flags in their order, and what padless lacks of them."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from padless.errors import UserError
from padless.integrations.importers.command import read_command, saved_flags
from padless.integrations.importers.settings import LOGGED, Settings

_USAGE = "Give marian's YAML file, its flags, or both. marian-vocab's command may come first."
_SHORT = {
    "c": "config",
    "m": "model",
    "t": "train-sets",
    "v": "vocabs",
    "e": "after-epochs",
    "d": "devices",
    "w": "workspace",
    "l": "learn-rate",
    "b": "beam-size",
    "n": "normalize",
    "o": "optimizer",
    "a": "after",
    "T": "tempdir",
}
_PATHS = ("model", "train-sets", "vocabs", "valid-sets", "valid-script-path", "valid-script-args")

_BASE = {
    "type": "transformer",
    "enc-depth": 6,
    "dec-depth": 6,
    "dim-emb": 512,
    "tied-embeddings-all": True,
    "transformer-dim-ffn": 2048,
    "transformer-heads": 8,
    "transformer-ffn-activation": "relu",
    "transformer-preprocess": "",
    "transformer-postprocess": "dan",
    "transformer-dropout": 0.1,
    "learn-rate": 3e-4,
    "lr-warmup": 16000,
    "lr-decay-inv-sqrt": 16000,
    "optimizer-params": [0.9, 0.98, 1e-9],
    "cost-type": "ce-mean-words",
    "label-smoothing": 0.1,
    "clip-norm": 0,
    "exponential-smoothing": 1e-4,
    "max-length": 100,
    "sync-sgd": True,
    "mini-batch-fit": True,
    "mini-batch": 1000,
    "workspace": 9500,
    "beam-size": 8,
    "valid-mini-batch": 16,
    "normalize": 1,
}
_BIG = _BASE | {
    "dim-emb": 1024,
    "transformer-dim-ffn": 4096,
    "transformer-heads": 16,
    "workspace": 13000,
    "learn-rate": 2e-4,
    "lr-warmup": 8000,
    "lr-decay-inv-sqrt": 8000,
    "optimizer-params": [0.9, 0.998, 1e-9],
    "valid-mini-batch": 8,
}
_PRE_NORM = {"transformer-preprocess": "n", "transformer-postprocess": "da", "transformer-postprocess-top": "n"}
_TASKS = {
    "transformer-base": _BASE,
    "transformer-big": _BIG,
    "transformer-base-prenorm": _BASE | _PRE_NORM,
    "transformer-big-prenorm": _BIG | _PRE_NORM,
}
_OF_BEST_DEEP = (
    "cost-type",
    "learn-rate",
    "lr-decay-inv-sqrt",
    "label-smoothing",
    "clip-norm",
    "exponential-smoothing",
    "sync-sgd",
    "mini-batch-fit",
    "mini-batch",
)
_BEST_DEEP = {key: _BASE[key] for key in _OF_BEST_DEEP} | {"enc-depth": 4, "dec-depth": 4, "tied-embeddings": True}

LACKING = {
    "guided-alignment": "attention is not trained on word alignments",
    "data-weighting unlikelihood-loss": "every pair and every word has the same weight",
    "pretrained-model embedding-vectors embedding-normalization embedding-fix-*": "Marian's weights are not read, so "
    "all weights start at random and are trained",
    "right-left": "targets are written from left to right",
    "max-length-crop": "a longer pair is dropped, and counted",
    "dropout-src dropout-trg": "whole words are not dropped out",
    "all-caps-every english-title-case-every": "no line's case is changed",
    "sentencepiece-alphas sentencepiece-options": "subwords are padless's own BPE, and are not sampled",
    "lr-decay lr-decay-reset-optimizer lr-decay-repeat-warmup": "the learning rate is cut only by --schedule plateau",
    "lr-warmup-start-rate lr-warmup-cycle lr-warmup-at-reload": "the learning rate rises once, from zero",
    "mini-batch-words-ref mini-batch-warmup mini-batch-track-lr": "the step's size and the learning rate stay as given",
    "dynamic-gradient-scaling normalize-gradient": "the gradient is limited by --clip-norm alone",
    "transformer-train-position-embeddings": "positions are fixed sinusoids",
    "transformer-no-projection transformer-pool transformer-tied-layers transformer-depth-scaling": "the layers are a "
    "plain transformer's",
    "word-penalty n-best word-scores": "held-out lines get one translation, by --length-penalty alone",
    "transformer-rnn-projection input-join-fields": "padless has no such layers or fields",
    "quantize-*": "weights are not quantized in training",
    "ulr train-embedder-rank lemma-* factors-dim-emb": "padless trains plain translation",
    "best-deep skip layer-normalization dropout-rnn": "they belong to Marian's recurrent models",
}
REASONS = {
    "maxi-batch maxi-batch-sort": "a step is a plain shuffle, and nothing is padded, so nothing is sorted beforehand",
    "sqlite sqlite-drop tempdir shuffle-in-ram": "the store is shuffled by its index",
    "log log-* valid-log lr-report disp-* quiet quiet-translation logical-epoch": LOGGED,
    "valid-translation-output": "translations are saved in the run's folder",
    "authors cite build-info dump-config version": "they are about Marian itself",
    "data-threads": "the data is prepared once. See --workers",
    "keep-best": "the best model by each metric is always kept",
    "cpu-threads": "padless takes a GPU where there is one. See --device; OMP_NUM_THREADS sets the threads",
    "workspace mini-batch-fit-step mini-batch-round-up": "padless measures what fits",
    "mini-batch mini-batch-words": "another flag decides the step's size, as in Marian",
    "no-reload no-restore-corpus ignore-model-config valid-reset-* sigterm": "the same command resumes a run exactly",
    "no-nccl sharding sync-freq multi-node*": "start `padless train` with torchrun, and see --shard",
    "cost-scaling check-nan check-gradient-nan gradient-norm-average-window": "in fp16, padless scales the loss by its "
    "own rule. See --loss-scale",
    "valid-max-length": "held-out pairs are held to --max-length",
    "allow-unk": "the search is transformers', which may write <unk>",
    "valid-* early-stopping*": "nothing is scored by it here. See --eval-source and --metrics",
    "dim-vocabs max-size": "the vocabulary's file is used whole",
    "sentencepiece-max-lines": "subwords are learned from a sample of 500,000 pairs",
    "tsv-fields input-types": "a line is a source and a target",
    "dim-rnn enc-type enc-cell* dec-cell* transformer-*aan* bert-* char-* ulr-* factor* multi-loss-type "
    "*guided-alignment-* data-weighting-type lr-decay-*": "they tune what padless lacks",
}


def read_settings(words: Sequence[str]) -> Settings:
    """Return the settings. An alias yields to the flags beside it, and a file to the command line."""
    command = read_command("marian", _USAGE, words, _SHORT)
    saved: dict[str, Any] = {}
    for file in command.files:
        saved |= _with_paths(saved_flags(file), file.parent, command.flags)
    sizes = {"max-size" if key == "model" else key: value for key, value in command.preparing.items()}  # Its -m.
    flags = _with_paths(command.flags, Path(), saved)
    return Settings("marian", sizes | _expanded(saved) | _expanded(flags), command.notes)


def _with_paths(values: dict[str, Any], folder: Path, others: dict[str, Any]) -> dict[str, Any]:
    """Return the values with their paths as `relative-paths` and `interpolate-env-vars` make them."""
    given = Settings("marian", values)
    is_relative = given.is_on("relative-paths")
    has_variables = Settings("marian", others | values).is_on("interpolate-env-vars")
    resolved = {key: value for key, value in values.items() if key not in ("relative-paths", "interpolate-env-vars")}
    for key in resolved.keys() & _PATHS:
        paths = [str(path) for path in given.many(key) if path]
        if has_variables:
            paths = [os.path.expandvars(path) for path in paths]
        if is_relative:
            paths = [path if path == "stdin" else str(folder / path) for path in paths]
        resolved[key] = paths
    return resolved


def _expanded(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values over those that their aliases stand for."""
    given = Settings("marian", values)
    implied = dict(_BEST_DEEP) if given.is_on("best-deep") else {}
    for task in map(str, given.many("task")):
        if task not in _TASKS:
            raise UserError(
                f"marian: task is {task!r}. Give one of {', '.join(_TASKS)}, or the flags that it stands for."
            )
        implied |= _TASKS[task]
    return implied | {key: value for key, value in values.items() if key != "task"}
