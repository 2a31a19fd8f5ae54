"""The sections of options that commands are made of. None means that padless derives the value."""

import math
import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from padless.config.tree import Section, option
from padless.errors import UserError

TASKS = ("causal", "masked", "translation")  # The folders of `padless.tasks`.
Precision = Literal["fp32", "bf16", "fp16"]
Schedule = Literal["cosine", "linear", "constant", "wsd", "polynomial", "inverse-sqrt", "plateau"]
Format = Literal["jsonl", "json", "csv", "tsv", "text", "parquet", "arrow", "tfrecord", "mindrecord"]
Shape = Literal[
    "text",
    "messages",
    "sharegpt",
    "input_ids",
    "prompt/completion",
    "prompt/response",
    "input/output",
    "question/answer",
    "alpaca",
    "dolly",
]

Frozen = Literal["fp32", "bf16", "4bit"]
Tracker = Literal["tensorboard", "wandb", "mlflow"]
METRICS = ("loss", "perplexity", "accuracy", "bleu", "chrf", "command")


# Far above any real run. Beyond them a slip of the finger would only hang.
MOST_EPOCHS, MOST_STEPS, MOST_STEP_TOKENS, MOST_TOKENS = 10**6, 10**9, 10**10, 10**15
_NAME = r"(?!\.)[^/\\*?\[=]+"  # Of a source or a held-out set, which also names a folder.
TOKENIZER_HELP = "a name on the Hugging Face Hub, a folder, or a tokenizer.json, SentencePiece .model or vocab.txt"
REMOTE_CODE_HELP = "run the Python code that comes with the model or tokenizer"
CACHE_HELP = "where prepared data and fetched files are kept (default: ~/.cache/padless)"
MAX_LENGTH_HELP = (
    "most ids in a piece, or in a side of a pair (default: 8192 or the longest chat; masked 512; translation 256)"
)


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Section):
    name: str = option(
        "a name on the Hugging Face Hub, a folder, a URL, a PEFT adapter, a config.json, or a preset such as bert-base",
        flag="--model",
        names_input=True,
    )
    revision: str | None = option("a branch, tag or commit on the Hub (default: main)", None, names_input=True)
    tokenizer: str | None = option(TOKENIZER_HELP + " (default: the model's)", None, names_input=True)
    from_scratch: bool = option("start from random weights, taking only the model's config", False)
    config: tuple[str, ...] | None = option(
        "NAME=VALUE over the model's config, such as num_hidden_layers=2", None, flag="--model-config"
    )
    weights: str | None = option("a MindSpore BERT .ckpt, in place of the model's own", None, names_input=True)
    trust_remote_code: bool = option(REMOTE_CODE_HELP, False, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights and self.from_scratch:
            raise UserError("--weights and --from-scratch both say what to start from. Give one of them.")


@dataclass(frozen=True, kw_only=True)
class LoraOptions(Section):
    rank: int | None = option(
        "train LoRA adapters of this rank on all linear layers, and freeze the rest",
        None,
        flag="--lora-rank",
        least=1,
        also=("lora-r", "use-peft"),
    )
    alpha: float | None = option(
        "an adapter's output is multiplied by this over the rank (default: twice the rank)",
        None,
        flag="--lora-alpha",
        least=1e-9,
    )
    dropout: float = option("on an adapter's input", 0.0, flag="--lora-dropout", least=0, below=1)
    frozen: Frozen | None = option(
        "of the frozen linear layers (default: bf16 if the arithmetic is, which changes no result; else fp32)",
        None,
        flag="--frozen-dtype",
        also=("load-in-4bit", "qlora"),
    )


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Section):
    """From files to what each record says. No tokenizer plays a part."""

    paths: tuple[str, ...] = option(
        "files, folders, globs, URLs, or - for standard input; or one store",
        (),
        flag="--data",
        also=("dataset",),
        names_input=True,
    )
    source: tuple[str, ...] | None = option(
        "for translation, in place of --data: files of sentences", None, names_input=True
    )
    target: tuple[str, ...] | None = option(
        "a file for each --source, with its translation line by line", None, names_input=True
    )
    source_lang: str | None = option("a key of `translation` in JSONL; for NLLB and mBART, their code", None)
    target_lang: str | None = option("the same for the target", None)
    format: Format | None = option("of every file (default: by its name, then by its first bytes)", None)
    encoding: str = option("of text that has no byte-order mark, such as cp1252", "utf-8")
    text_unit: Literal["file", "line", "paragraph"] | None = option(
        "what makes one document in plain text (default: file; masked: paragraph)",
        None,
        also=("sample-by", "line-by-line"),
    )
    literal_quotes: bool = option('in CSV and TSV, " is text and never encloses a cell', False)
    shape: Shape | None = option("which fields to train on, where a record has several shapes", None)
    text_field: str | None = option("the field, or dotted path, that holds the text or the messages", None)
    prompt_field: str | None = option("the field, or dotted path, that holds the prompt", None)
    answer_field: str | None = option("the field, or dotted path, that holds the answer", None)
    ignore_fields: tuple[str, ...] | None = option(
        "fields that mean nothing in this data, at any depth of a record, such as label", None
    )
    on_error: Literal["stop", "skip"] = option("what to do with a malformed record", "stop")
    max_record_mb: int = option("refuse a larger record", 256, least=1, free=True)
    max_depth: int = option("refuse a record whose JSON nests deeper", 100, least=1, below=301, free=True)
    max_expansion: int = option("refuse a compressed file that grows more times over", 300, least=1, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.prompt_field) != bool(self.answer_field):
            raise UserError("--prompt-field and --answer-field go together. Give both.")
        if sum(map(bool, (self.shape, self.text_field, self.prompt_field))) > 1:
            raise UserError("--shape, --text-field and --prompt-field each say what to train on. Give one of them.")
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise UserError(f"--encoding {self.encoding} is unknown. Give one such as cp1252 or utf-16-le.") from None


@dataclass(frozen=True, kw_only=True)
class DataOptions(ReadOptions):
    document_end: str | None = option("the token that ends a document (default: the end-of-text token)", None)
    chat_template: str | None = option(
        "a Jinja file, or `plain`, in place of the tokenizer's chat template", None, names_input=True
    )
    add_tokens: tuple[str, ...] | None = option(
        "new tokens for the tokenizer, such as a chat template's; the embeddings grow to hold them", None
    )
    template_args: tuple[str, ...] | None = option(
        "NAME=VALUE for the chat template, such as enable_thinking=false", None, also=("chat-template-kwargs",)
    )
    train_on: Literal["answers", "last", "all"] = option("of a chat: every answer, the last, or every token", "answers")
    plain_prompts: bool = option("join prompt and completion as they are, without the chat template", False)
    parse_control_tokens: bool = option("read control tokens typed in the data as tokens, not as text", False)
    lower_case: bool = option("make a WordPiece tokenizer, such as a bare vocab.txt, lower-case its text", False)
    sentences: Literal["split", "lines"] = option(
        "for --next-sentence: they end at punctuation and line ends, or at line ends alone", "split"
    )
    segmenter: Literal["jieba", "spaces", "characters"] = option(
        "for --whole-word: Chinese words are found by jieba, end at spaces, or are single characters", "jieba"
    )
    pretokenized: bool = option("for translation: the text is split into pieces already, by spaces", False)
    vocab_size: int = option("most tokens of a vocabulary that is made for translation", 32000, least=4, below=2**31)
    separate_vocabs: bool = option("make one of that size for each side, not a joint one", False)
    vocabs: tuple[str, ...] | None = option(
        "Marian's or Sockeye's vocabulary, or one for each side", None, names_input=True
    )
    source_prefix: str | None = option("text before every source, such as T5's instruction", None)
    max_ratio: float | None = option("drop a pair if one side has over so many times the other's tokens", None, least=1)
    min_characters: int = option("drop a record with fewer, less punctuation and repeated spaces", 0, least=0)
    min_tokens: int = option("drop a record with fewer, special tokens included", 0, least=0)
    deduplicate: bool = option("drop an example whose tokens and targets equal an earlier one's", False)
    max_tokens: int | None = option("read the data only as far as this many, such as 2B", None, least=1, counted=True)
    templates: tuple[str, ...] | None = option(
        'make a record by one of these, such as {"prompt": "Say {word}", "answer": "{word}"}', None
    )
    transform: str | None = option(
        "run this Python file's transform(data, num_sample, rng) on each record", None, names_input=True
    )
    demonstrations: tuple[float, ...] | None = option("the weights of 0, 1, 2... other records put before each", None)
    demonstrations_within: int | None = option(
        "use fewer demonstrations where an example would have more tokens (default: --max-length)", None, least=2
    )
    hold_out: float = option("share of the records to mark as held out, never a demonstration", 0.0, least=0, below=1)
    draw_seed: int = option("of each record's template, demonstrations and holding out", 0, least=0)
    workers: int | None = option(
        "processes that tokenize (default: one a core)", None, least=1, free=True, also=("num-proc",)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.templates or self.transform) and sum(
            map(bool, (self.templates, self.transform, self.shape, self.text_field, self.prompt_field))
        ) > 1:
            raise UserError("--templates and --transform say what to train on by themselves. Give no other such flag.")
        if self.transform and not Path(self.transform).expanduser().is_file():
            raise UserError(f"{self.transform}: no such file. Give --transform a Python file.")
        if (weights := self.demonstrations) and not (all(0 <= w < math.inf for w in weights) and any(weights)):
            raise UserError(f"--demonstrations is {list(weights)}. Give weights of 0 or more, one at least above 0.")


def check_weight(share: float | None, repeats: float | None) -> None:
    if share is not None and repeats is not None:
        raise UserError("has both a share and repeats. Give one of them.")
    for name, weight in (("share", share), ("repeats", repeats)):
        if weight is not None and not 0 < weight < math.inf:
            raise UserError(f"{name} is {weight}. Give a number above 0, or leave the source out.")
    if repeats and repeats >= MOST_EPOCHS:
        raise UserError(f"repeats is {repeats}. Give a number below {MOST_EPOCHS:,}.")


@dataclass(frozen=True, kw_only=True)
class SourceOptions(DataOptions):
    """An entry of a mixture."""

    name: str = option("what the source is called")
    label: str | None = option("under which its loss is logged (default: its name)", None)
    share: float | None = option("of each step; if all sources have one, they may add up to anything", None)
    repeats: float | None = option("passes over it in an epoch (default: 1, unless it has a share)", None)
    eval_fraction: float | None = option("share of it to hold out (default: the run's)", None, least=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_weight(self.share, self.repeats)
        if not self.paths:
            raise UserError("has no `data`. Give it files, or a store.")
        if not re.fullmatch(_NAME, self.name):
            raise UserError(r"A name has none of / \ * ? [ = and does not begin with a dot. Change it.")


@dataclass(frozen=True, kw_only=True)
class HeldOutOptions(Section):
    paths: tuple[str, ...] | None = option(
        "data to score before and after training; NAME=PATH is a set of its own",
        None,
        flag="--eval-data",
        names_input=True,
    )
    source: tuple[str, ...] | None = option("the same, as --source", None, flag="--eval-source", names_input=True)
    target: tuple[str, ...] | None = option("the same, as --target", None, flag="--eval-target", names_input=True)
    fraction: float = option("share of --data to hold out instead", 0.0, flag="--eval-fraction", least=0, below=1)
    every: int | None = option(
        "also score every so many steps", None, flag="--eval-every", least=1, free=True, also=("eval-steps",)
    )
    metrics: tuple[str, ...] | None = option(
        f"keep the best model by each of these: {', '.join(METRICS)} (default: none; translation loss bleu chrf)", None
    )
    select: str | None = option(
        "the metric whose best model is the result, or `last` (default: the first metric)", None
    )
    patience: int | None = option(
        "stop after so many scores without a better one by that metric",
        None,
        flag="--early-stopping",
        least=1,
        free=True,
    )
    command: str | None = option(
        "a program that takes a file of translations and prints a score, higher if better",
        None,
        flag="--score-command",
        free=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.paths and self.fraction:
            raise UserError("--eval-data and --eval-fraction both name the held-out data. Give one of them.")

        if self.target and len(self.target) != len(self.paths or ()):
            raise UserError("--eval-source and --eval-target go together. Give a target file for each source file.")

    @property
    def words(self) -> list[str]:
        """Of the command. No shell plays a part."""
        try:
            return shlex.split(self.command or "") or [""]
        except ValueError as error:
            raise UserError(f"--score-command {self.command}: {error}. Mend its quotes.") from None

    @property
    def selected_metric(self) -> str | None:
        """The metric whose best model is the run's result, or None if that is the last model."""
        return None if self.select == "last" else self.select

    @property
    def watched(self) -> str:
        """The metric of early stopping and plateaus."""
        return self.selected_metric or (self.metrics or METRICS)[0]

    def sets(self, unnamed: str) -> dict[str, dict[str, tuple[str, ...] | None]]:
        """Each one's `paths` and `target`."""
        found: dict[str, list[tuple[str, str]]] = {}
        for word, target in zip(self.paths or (), self.target or self.paths or (), strict=True):
            named = None if os.path.lexists(word) else re.fullmatch(f"({_NAME})=(.+)", word)
            name, path = named.groups() if named else (unnamed, word)
            found.setdefault(name, []).append((path, target))
        sides = {name: [*zip(*pairs, strict=True)] for name, pairs in found.items()}
        return {name: {"paths": paths, "target": self.target and targets} for name, (paths, targets) in sides.items()}


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Section):
    beam_size: int = option(
        "1 is greedy; a model's saved search settings come before these defaults",
        4,
        least=1,
        free=True,
        also=("num-beams",),
    )
    length_penalty: float = option(
        "a hypothesis's log-probability is divided by its length to this power",
        1.0,
        least=0,
        free=True,
        also=("normalize",),
    )
    length_factor: float | None = option(
        "cut a translation at so many times its source's tokens, and 5 (default: not before --max-length)",
        None,
        least=0,
        free=True,
    )
    batch_lines: int = option("sentences that are translated at once", 32, least=1, free=True)


@dataclass(frozen=True, kw_only=True)
class MaskingOptions(Section):
    rate: float = option(
        "share of the tokens to predict", 0.15, flag="--mask-rate", least=0, below=1, also=("mlm-probability",)
    )
    max_predictions: int | None = option("most targets in a piece (default: no cap)", None, least=1)
    whole_word: bool = option("mask all of a word's tokens together", False)
    next_sentence: bool = option("train on pairs, and on whether the second part follows the first", False)


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Section):
    max_length: int | None = option(
        MAX_LENGTH_HELP, None, least=3, also=("max-seq-length", "block-size", "cutoff-len", "sequence-len")
    )
    step_tokens: int | None = option(
        "tokens, or in translation target tokens, in a step (default: by the kind and size of the data)",
        None,
        least=1,
        counted=True,
        below=MOST_STEP_TOKENS,
        also=("tokens-per-batch", "max-tokens-per-batch", "mini-batch-words"),
    )
    step_examples: int | None = option(
        "the batch size: pieces in a step on all ranks, in place of --step-tokens",
        None,
        least=1,
        also=("batch-size", "global-batch-size", "train-batch-size", "per-device-train-batch-size"),
    )
    epochs: int | None = option(
        "passes over the data (default: 1 for documents, 2 for chats, 3 masked, 10 translation)",
        None,
        least=1,
        below=MOST_EPOCHS,
        also=("num-train-epochs", "num-epochs", "max-epochs"),
    )
    steps: int | None = option(
        "steps to run; with --epochs, whichever ends first",
        None,
        least=1,
        below=MOST_STEPS,
        also=("max-steps", "num-steps", "train-steps", "max-updates"),
    )
    tokens: int | None = option(
        "tokens to train on, such as 20B, in place of --steps", None, least=1, below=MOST_TOKENS, counted=True
    )
    shares_of: Literal["tokens", "examples"] = option("what the sources' shares are shares of", "tokens")
    shuffle: bool = option("the data; without, it is read in its own order", True)
    stream: bool = option("tokenize on the fly, with no store; needs --steps or --tokens", False, also=("streaming",))
    buffer_mb: float | None = option("of a stream: the input that a rank shuffles at once (default: 8)", None, least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_tokens and self.step_examples:
            raise UserError("--step-tokens and --step-examples both say how large a step is. Give one of them.")


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Section):
    name: Literal["adamw", "lamb", "momentum", "thor"] = option("momentum is plain SGD", "adamw", flag="--optimizer")
    lr: float | None = option(
        "the peak rate (default: by the job and the optimizer)", None, least=0, also=("learning-rate",)
    )
    schedule: Schedule | None = option(
        "after warm-up: to a tenth, to zero, level, level and then to zero, to --end-lr, by the step's root, or "
        "whenever "
        "the held-out score stalls (default: cosine; masked linear; translation inverse-sqrt)",
        None,
    )
    warmup_steps: int | None = option("over which the rate rises (default: 2% of the run; masked 6%)", None, least=0)
    decay_steps: int | None = option(
        "in which it falls: wsd's last, or polynomial's first (default: 10% of the run; polynomial all)", None, least=0
    )
    plateau_factor: float | None = option(
        "of plateau: what the rate is multiplied by (default: 0.9)", None, least=1e-9, below=1
    )
    plateau_patience: int | None = option(
        "of plateau: after so many scores without a better one (default: 8)", None, least=1
    )
    smoothing: float | None = option(
        "score and save a running average of the weights, which each step moves by this, such as 1e-4",
        None,
        least=0,
        below=1,
        also=("ema", "exponential-smoothing"),
    )
    end_lr: float | None = option("of polynomial: the last rate (default: 0)", None, least=0)
    power: float | None = option("of polynomial (default: 1)", None, least=0)
    weight_decay: float | None = option("(default: 0.01; momentum 0; thor 1e-5)", None, least=0)
    decay_filter: tuple[str, ...] | None = option(
        "no decay for a weight whose name holds one of these (default: none for norms and biases)", None
    )
    clip_norm: float = option(
        "limit on the gradient's norm; 0 turns clipping off", 1.0, least=0, also=("max-grad-norm",)
    )
    clip_by: Literal["global", "tensor"] | None = option(
        "one norm, or each tensor's (default: global; thor tensor)", None
    )
    betas: tuple[float, ...] | None = option("of adamw and lamb (default: 0.9 0.95; masked 0.9 0.98)", None)
    eps: float | None = option("of adamw and lamb (default: 1e-8)", None, least=1e-30, also=("adam-epsilon",))
    bias_correction: bool | None = option("of adamw and lamb (default: on)", None)
    momentum: float | None = option("of momentum and thor (default: 0.9)", None, least=0, below=1)
    damping: float | None = option("of thor, at first (default: 0.007035)", None, least=1e-12)
    end_damping: float | None = option("of thor, at last (default: 1e-6)", None, least=1e-12)
    damping_power: float | None = option("of thor: of the damping's fall (default: 4)", None, least=0)
    damping_steps: int | None = option("of thor: in which the damping falls (default: 30000)", None, least=1)
    refresh_every: int | None = option("of thor: steps between two sums of its factors (default: 100)", None, least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.betas and not (len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)):
            raise UserError(f"--betas is {list(self.betas)}. Give two numbers of at least 0 and below 1.")


@dataclass(frozen=True, kw_only=True)
class LossScaleOptions(Section):
    initial: float | None = option(
        "what the loss is multiplied by at first (default: 65536 in fp16, else none)",
        None,
        flag="--loss-scale",
        least=1,
        free=True,
    )
    fixed: bool = option("never change it", False, flag="--fixed-loss-scale", free=True)
    factor: float = option(
        "by which it falls after an overflow, and rises", 2.0, flag="--loss-scale-factor", least=1, free=True
    )
    window: int = option(
        "steps without an overflow after which it rises", 1000, flag="--loss-scale-window", least=1, free=True
    )


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(Section):
    save_every: int | None = option("also save every so many steps", None, least=1, free=True, also=("save-steps",))
    save_minutes: float = option("save when so long has passed since the last time", 30.0, least=0, free=True)
    keep_last: int = option(
        "checkpoints to keep beside the best; 0 saves none", 2, least=0, free=True, also=("save-total-limit",)
    )
    keep_every: int | None = option("save every so many steps, and keep those for good", None, least=1, free=True)
    time_limit: str | None = option("save and exit after so long: 90s, 50m, 3.5h, 2d or 3:50:00", None, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.seconds or self.save_every or self.keep_every) and not self.keep_last:
            raise UserError("--keep-last 0 turns checkpoints off, and other flags ask for them. Give 1 or more.")

    @property
    def seconds(self) -> float | None:
        if self.time_limit is None:
            return None
        if found := re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", self.time_limit):
            return float(found[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[found[2]]
        if found := re.fullmatch(r"(\d+):(\d\d):(\d\d)", self.time_limit):
            return int(found[1]) * 3600 + int(found[2]) * 60 + int(found[3])
        raise UserError(f"--time-limit is {self.time_limit!r}. Give one such as 90s, 50m, 3.5h, 2d or 3:50:00.")


@dataclass(frozen=True, kw_only=True)
class MachineOptions(Section):
    device: Literal["cpu", "cuda", "mps"] | None = option("(default: the fastest present)", None, free=True)
    precision: Precision | None = option("of the arithmetic (default: bf16 where it is native)", None, free=True)
    gpu_precision: Precision | None = option(
        "in place of --precision: this on a GPU, and fp32 on a CPU", None, free=True
    )
    micro_tokens: int | None = option(
        "tokens in a forward pass; changes only rounding, dropout and a balance loss",
        None,
        least=1,
        free=True,
        also=("gradient-accumulation-steps", "micro-batch-size"),
    )
    require_packed: bool = option("stop if the model fails the probe, instead of padding", False, free=True)
    cache_dir: str | None = option(CACHE_HELP, None, free=True)


@dataclass(frozen=True, kw_only=True)
class TrainingMachineOptions(MachineOptions):
    activation_checkpointing: bool = option(
        "recompute each layer's activations to save memory", False, free=True, also=("gradient-checkpointing",)
    )
    compile: bool | None = option("torch.compile the layers (default: in long runs on CUDA)", None, free=True)
    shard: bool = option("spread weights and optimizer state over the ranks", False, free=True, also=("fsdp",))
    shard_size: int | None = option("shard inside groups of so many ranks, each with a copy", None, least=1, free=True)
    profile: bool = option("write a torch.profiler trace of a few steps into the run's folder", False, free=True)
