"""The sections of options that commands are made of. None means that padless derives the value."""

import math
import os
import re
import shlex
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal, Self

from padless.config.tree import Section, option
from padless.errors import UserError

# The folders of `padless.tasks`.
TASKS = (
    "causal",
    "masked",
    "translation",
    "preference",
    "distillation",
    "classification",
    "token-classification",
    "reward",
)
Precision = Literal["fp32", "bf16", "fp16"]
Schedule = Literal["cosine", "linear", "constant", "wsd", "polynomial", "inverse-sqrt", "plateau"]
Format = Literal["jsonl", "json", "csv", "tsv", "text", "conll", "parquet", "arrow", "tfrecord", "mindrecord"]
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
    "request/response",
]

Frozen = Literal["fp32", "bf16", "4bit"]
CheckpointingMode = Literal["selective", "full"]
Tracker = Literal["tensorboard", "wandb", "mlflow"]
METRICS = (
    "loss",
    "perplexity",
    "accuracy",
    "bleu",
    "chrf",
    "command",
    "reward_accuracy",
    "reward_margin",
    "macro_f1",
    "micro_f1",
    "pearson",
    "spearman",
    "entity_f1",
    "entity_precision",
    "entity_recall",
)


# Far above any real run. Beyond them a slip of the finger would only hang.
MOST_EPOCHS = 10**6
MOST_STEPS = 10**9
MOST_STEP_TOKENS = 10**10
MOST_TOKENS = 10**15
_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NAME = r"(?!\.)[^/\\*?\[=]+"  # Of a source or a held-out set, which also names a folder.
TOKENIZER_HELP = "a name on the Hugging Face Hub, a folder, or a tokenizer.json, SentencePiece .model or vocab.txt"
REMOTE_CODE_HELP = "run the Python code that comes with the model or tokenizer"
CACHE_HELP = "where prepared data and fetched files are kept (default: ~/.cache/padless)"
MAX_LENGTH_HELP = "maximum sequence length in tokens, or that of each side of a pair (default: by the task)"


def _count_given(*values: object) -> int:
    return len([value for value in values if value])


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
        "train LoRA adapters of this rank, and freeze the rest",
        None,
        flag="--lora-rank",
        least=1,
    )
    alpha: float | None = option(
        "LoRA's alpha: an adapter's output is multiplied by alpha over the rank (default: twice the rank; with "
        "--rslora 8)",
        None,
        flag="--lora-alpha",
        least=1e-9,
    )
    dropout: float = option(
        "dropout probability on the input of each LoRA adapter", 0.0, flag="--lora-dropout", least=0, below=1
    )
    targets: tuple[str, ...] | None = option(
        "the layers that get LoRA adapters, by any part of their names, such as q_proj v_proj, self_attn or experts "
        "(default: all linear layers and experts)",
        None,
        flag="--lora-targets",
    )
    modules_to_save: tuple[str, ...] | None = option(
        "modules that are trained whole beside LoRA, by the ends of their names, such as embed_tokens lm_head", None
    )
    rslora: bool = option("rank-stabilized LoRA: divide alpha by the root of the rank, and not by the rank", False)
    frozen: Frozen | None = option(
        "data type of the frozen linear layers and experts under LoRA; 4bit quantizes them, as QLoRA does (default: "
        "4bit for a model saved in NF4; bf16 if the arithmetic is, which changes no result; else fp32)",
        None,
        flag="--frozen-dtype",
    )


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Section):
    """From files to what each record says. No tokenizer plays a part."""

    paths: tuple[str, ...] = option(
        "files, folders, globs, URLs, or - for standard input; or one store",
        (),
        flag="--data",
        names_input=True,
    )
    source: tuple[str, ...] | None = option(
        "files of source sentences for translation, in place of --data", None, names_input=True
    )
    target: tuple[str, ...] | None = option(
        "files of target sentences: one for each --source, with its translation line by line", None, names_input=True
    )
    source_lang: str | None = option(
        "source language: a key of `translation` in JSONL; for NLLB and mBART, their code", None
    )
    target_lang: str | None = option(
        "target language: a key of `translation` in JSONL; for NLLB and mBART, their code", None
    )
    format: Format | None = option(
        "file format of all the data (default: by a file's name, then by its first bytes)", None
    )
    encoding: str = option("character encoding of text that has no byte-order mark, such as cp1252", "utf-8")
    text_unit: Literal["file", "line", "paragraph"] | None = option(
        "what makes one document in plain text (default: file; masked: paragraph)",
        None,
    )
    literal_quotes: bool = option('in CSV and TSV, " is text and never encloses a cell', False)
    shape: Shape | None = option("which fields to train on, where a record has several shapes", None)
    text_field: str | None = option("the field, or dotted path, that holds the text or the messages", None)
    prompt_field: str | None = option("the field, or dotted path, that holds the prompt", None)
    answer_field: str | None = option("the field, or dotted path, that holds the answer", None)
    label_field: str | None = option(
        "the field, or dotted path, that holds the label or the tags; in CoNLL, a column (default: label; "
        "ner_tags or tags; the last column)",
        None,
    )
    ignore_fields: tuple[str, ...] | None = option(
        "fields that mean nothing in this data, at any depth of a record, such as label", None
    )
    on_error: Literal["stop", "skip"] = option("what to do with a malformed record", "stop")
    max_record_mb: int = option("refuse a record of more megabytes than this", 256, least=1, free=True)
    max_depth: int = option("refuse a record whose JSON nests deeper than this", 100, least=1, below=301, free=True)
    max_expansion: int = option(
        "refuse a compressed file that grows more than this many times over", 300, least=1, free=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.prompt_field) != bool(self.answer_field):
            raise UserError("--prompt-field and --answer-field go together. Give both.")
        if _count_given(self.shape, self.text_field, self.prompt_field) > 1:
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
        "NAME=VALUE for the chat template, such as enable_thinking=false", None
    )
    train_on: Literal["answers", "last", "all"] = option(
        "which tokens of a chat count in the loss: every assistant answer, the last, or all tokens", "answers"
    )
    plain_prompts: bool = option("join prompt and completion as they are, without the chat template", False)
    parse_control_tokens: bool = option("read control tokens typed in the data as tokens, not as text", False)
    lower_case: bool = option("make a WordPiece tokenizer, such as a bare vocab.txt, lower-case its text", False)
    sentences: Literal["split", "lines"] = option(
        "where --next-sentence takes a sentence to end: at punctuation and line ends, or at line ends alone", "split"
    )
    segmenter: Literal["jieba", "spaces", "characters"] = option(
        "how --whole-word finds Chinese words: by jieba, at spaces, or as single characters", "jieba"
    )
    pretokenized: bool = option("the text to translate is split into subword tokens already, by spaces", False)
    vocab_size: int = option("largest size of a vocabulary that is made for translation", 32000, least=4, below=2**31)
    separate_vocabs: bool = option("make a vocabulary of --vocab-size for each language, not a joint one", False)
    vocabs: tuple[str, ...] | None = option(
        "Marian's or Sockeye's vocabulary, or one for each side", None, names_input=True
    )
    source_prefix: str | None = option("text to put before every source sentence, such as T5's instruction", None)
    max_ratio: float | None = option(
        "drop a sentence pair if one side has over this many times the other's tokens", None, least=1
    )
    min_characters: int = option(
        "drop a record with fewer characters than this, not counting punctuation and repeated spaces", 0, least=0
    )
    min_tokens: int = option("drop a record with fewer tokens than this, special tokens included", 0, least=0)
    deduplicate: bool = option("drop an example whose tokens and targets equal an earlier one's", False)
    max_tokens: int | None = option("read only this many tokens of the data, such as 2B", None, least=1, counted=True)
    templates: tuple[str, ...] | None = option(
        'JSON templates, one of which rewrites each record, such as {"prompt": "Say {word}", "answer": "{word}"}', None
    )
    transform: str | None = option(
        "run this Python file's transform(data, num_sample, rng) on each record", None, names_input=True
    )
    demonstrations: tuple[float, ...] | None = option(
        "few-shot prompting: the weights of putting 0, 1, 2... other records before each", None
    )
    demonstrations_within: int | None = option(
        "use fewer demonstrations where an example would have more tokens than this (default: --max-length)",
        None,
        least=2,
    )
    hold_out: float = option("share of the records to mark as held out, never a demonstration", 0.0, least=0, below=1)
    draw_seed: int = option("random seed of each record's template, demonstrations and holding out", 0, least=0)
    workers: int | None = option("number of processes that tokenize (default: one a core)", None, least=1, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        layouts = _count_given(self.templates, self.transform, self.shape, self.text_field, self.prompt_field)
        if (self.templates or self.transform) and layouts > 1:
            raise UserError("--templates and --transform say what to train on by themselves. Give no other such flag.")
        if self.transform and not Path(self.transform).expanduser().is_file():
            raise UserError(f"{self.transform}: no such file. Give --transform a Python file.")
        weights = self.demonstrations
        if weights and not (any(weights) and all(0 <= weight < math.inf for weight in weights)):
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
    label: str | None = option("name under which the source's loss is logged (default: its name)", None)
    share: float | None = option(
        "the source's share of each step; if all sources have one, they may add up to anything", None
    )
    repeats: float | None = option(
        "how many times an epoch goes through the source (default: 1, unless it has a share)", None
    )
    eval_fraction: float | None = option(
        "share of the source to hold out for evaluation (default: the run's)", None, least=0, below=1
    )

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
        "validation data, which is evaluated before and after training; NAME=PATH is a set of its own",
        None,
        flag="--eval-data",
        names_input=True,
    )
    source: tuple[str, ...] | None = option(
        "files of source sentences for validation, in place of --eval-data",
        None,
        flag="--eval-source",
        names_input=True,
    )
    target: tuple[str, ...] | None = option(
        "files of target sentences for validation, one for each --eval-source",
        None,
        flag="--eval-target",
        names_input=True,
    )
    fraction: float = option(
        "share of --data to hold out as a validation split, in place of --eval-data",
        0.0,
        flag="--eval-fraction",
        least=0,
        below=1,
    )
    every: int | None = option(
        "also evaluate on the validation data every this many steps", None, flag="--eval-every", least=1, free=True
    )
    metrics: tuple[str, ...] | None = option(
        f"keep the best model by each of these: {', '.join(METRICS)} (default: none; translation loss bleu chrf)", None
    )
    select: str | None = option(
        "the metric whose best model is the result, or `last` (default: the first metric)", None
    )
    patience: int | None = option(
        "early stopping: stop after this many evaluations in which the selected metric does not improve",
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
        """The program of --score-command, and its arguments. No shell plays a part."""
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
        """Return the `paths` and `target` of each held-out set, by its name. Paths without one go under `unnamed`."""
        paths: dict[str, list[str]] = {}
        targets: dict[str, list[str]] = {}
        for index, word in enumerate(self.paths or ()):
            named = None if os.path.lexists(word) else re.fullmatch(f"({_NAME})=(.+)", word)
            name, path = named.groups() if named else (unnamed, word)
            paths.setdefault(name, []).append(path)
            if self.target:
                targets.setdefault(name, []).append(self.target[index])
        return {
            name: {"paths": tuple(paths[name]), "target": tuple(targets[name]) if self.target else None}
            for name in paths
        }


@dataclass(frozen=True, kw_only=True)
class SearchOptions(Section):
    beam_size: int = option(
        "number of beams in beam search; 1 is greedy; a model's saved search settings come before these defaults",
        4,
        least=1,
        free=True,
    )
    length_penalty: float = option(
        "length penalty of beam search: a hypothesis's log-probability is divided by its length to this power",
        1.0,
        least=0,
        free=True,
    )
    length_factor: float | None = option(
        "cut a translation at this many times its source's tokens, plus 5 (default: not before --max-length)",
        None,
        least=0,
        free=True,
    )
    batch_lines: int = option(
        "batch size of translating: the number of sentences that are translated at once", 32, least=1, free=True
    )


@dataclass(frozen=True, kw_only=True)
class MaskingOptions(Section):
    rate: float = option(
        "masking probability of masked language modeling: the share of the tokens to predict",
        0.15,
        flag="--mask-rate",
        least=0,
        below=1,
    )
    max_predictions: int | None = option("most masked tokens to predict in a sequence (default: no cap)", None, least=1)
    whole_word: bool = option("whole-word masking: mask all of a word's tokens together", False)
    next_sentence: bool = option(
        "next-sentence prediction: train on pairs, and on whether the second part follows the first", False
    )


# The options that only one loss of --task preference reads.
OF_ONE_LOSS = {"--simpo-gamma": "simpo", "--desirable-weight": "kto", "--undesirable-weight": "kto"}


@dataclass(frozen=True, kw_only=True)
class PreferenceOptions(Section):
    loss: Literal["dpo", "ipo", "simpo", "orpo", "kto"] = option(
        "the loss of preference tuning; kto also takes single answers with a label", "dpo"
    )
    beta: float | None = option(
        "beta of the preference loss: the scale of its rewards or, in orpo, the weight of the odds ratio (default: "
        "0.1; simpo 2.5)",
        None,
        least=1e-9,
    )
    simpo_gamma: float | None = option(
        "SimPO's target reward margin, not divided by beta (default: 0.55 times beta)", None, least=0
    )
    desirable_weight: float | None = option("KTO's weight of the loss on good answers (default: 1)", None, least=0)
    undesirable_weight: float | None = option("KTO's weight of the loss on bad answers (default: 1)", None, least=0)
    reference_model: str | None = option(
        "the reference model of dpo, ipo and kto (default: the starting model; eval needs one)", None, names_input=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for flag in self.changed():
            owner = OF_ONE_LOSS.get(flag, self.loss)
            if owner != self.loss:
                raise UserError(f"{flag} belongs to {owner}. Add --loss {owner}, or leave it out.")
        if self.reference_model and not self.has_reference:
            raise UserError(f"--reference-model would do nothing: --loss {self.loss} has no reference. Leave it out.")

    @property
    def has_reference(self) -> bool:
        return self.loss in ("dpo", "ipo", "kto")


@dataclass(frozen=True, kw_only=True)
class DistillationOptions(Section):
    teacher: str | None = option(
        "knowledge distillation: the model to learn from, with the same vocabulary: a name, folder, URL or adapter",
        None,
        names_input=True,
    )
    kl: Literal["forward", "reverse"] = option(
        "direction of distillation's KL divergence: forward covers all that the teacher might say, and reverse "
        "seeks what it finds likeliest",
        "forward",
    )
    temperature: float = option(
        "temperature of both distributions in distillation's KL divergence, which is multiplied by its square",
        1.0,
        least=0.01,
    )
    cross_entropy_share: float = option(
        "share of distillation's loss that is the plain cross-entropy of the data's own tokens", 0.0, least=0, below=1
    )


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Section):
    max_length: int | None = option(MAX_LENGTH_HELP, None, least=3)
    step_tokens: int | None = option(
        "global batch size in tokens, or in translation target tokens, over all ranks and gradient accumulation "
        "(default: by the kind and size of the data)",
        None,
        least=1,
        counted=True,
        below=MOST_STEP_TOKENS,
    )
    step_examples: int | None = option(
        "global batch size in sequences, over all ranks and gradient accumulation, in place of --step-tokens",
        None,
        least=1,
    )
    epochs: int | None = option(
        "number of epochs, or passes over the data (default: by the task)",
        None,
        least=1,
        below=MOST_EPOCHS,
    )
    steps: int | None = option(
        "number of optimizer steps to run; with --epochs, whichever ends first",
        None,
        least=1,
        below=MOST_STEPS,
    )
    tokens: int | None = option(
        "number of tokens to train on, such as 20B, in place of --steps", None, least=1, below=MOST_TOKENS, counted=True
    )
    shares_of: Literal["tokens", "examples"] = option(
        "whether the shares of a mixture's sources count tokens or examples", "tokens"
    )
    shuffle: bool = option("shuffle the data; otherwise it is read in its own order", True)
    group_by_prefix: bool = option(
        "put sequences with a long common prefix, such as the questions on one document, into one step, where the "
        "prefix is computed once; this makes steps less random",
        False,
    )
    stream: bool = option("stream the data, tokenizing on the fly with no store; needs --steps or --tokens", False)
    buffer_mb: float | None = option(
        "shuffle buffer of --stream, in megabytes of input on each rank (default: 8)", None, least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.step_tokens and self.step_examples:
            raise UserError("--step-tokens and --step-examples both say how large a step is. Give one of them.")


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Section):
    name: Literal["adamw", "lamb", "momentum", "muon", "thor"] = option(
        "the optimizer; momentum is SGD with momentum, and muon leaves embeddings, head and norms to AdamW",
        "adamw",
        flag="--optimizer",
    )
    dtype: Literal["fp32", "8bit"] = option(
        "type of AdamW's state: 8bit needs 2 bytes a weight in place of 8, and bitsandbytes",
        "fp32",
        flag="--optimizer-dtype",
    )
    lr: float | None = option("peak learning rate (default: by the job and the optimizer)", None, least=0)
    schedule: Schedule | None = option(
        "learning rate schedule after warm-up: cosine falls to a tenth, linear to zero, wsd stays level and then "
        "falls to zero, polynomial falls to --end-lr, inverse-sqrt by the step's root, and plateau when validation "
        "stalls (default: by the task)",
        None,
    )
    warmup_steps: int | None = option(
        "number of steps of linear learning rate warm-up (default: by the task)", None, least=0
    )
    decay_steps: int | None = option(
        "number of steps of learning rate decay: the last of wsd, or the first of polynomial (default: 10% of the "
        "run; polynomial all)",
        None,
        least=0,
    )
    plateau_factor: float | None = option(
        "what the plateau schedule multiplies the learning rate by (default: 0.9)", None, least=1e-9, below=1
    )
    plateau_patience: int | None = option(
        "number of evaluations without improvement after which the plateau schedule lowers the learning rate "
        "(default: 8)",
        None,
        least=1,
    )
    smoothing: float | None = option(
        "evaluate and save an exponential moving average (EMA) of the weights, which each step moves by this, such as "
        "1e-4",
        None,
        least=0,
        below=1,
    )
    end_lr: float | None = option("final learning rate of the polynomial schedule (default: 0)", None, least=0)
    power: float | None = option("exponent of the polynomial schedule (default: 1)", None, least=0)
    weight_decay: float | None = option("weight decay (default: 0.01; momentum 0; thor 1e-5)", None, least=0)
    decay_filter: tuple[str, ...] | None = option(
        "no weight decay for a parameter whose name holds one of these words (default: none for norms and biases)", None
    )
    clip_norm: float = option("gradient clipping: the largest gradient norm; 0 turns clipping off", 1.0, least=0)
    clip_by: Literal["global", "tensor"] | None = option(
        "clip the norm of all gradients together, or of each tensor's (default: global; thor tensor)", None
    )
    betas: tuple[float, ...] | None = option(
        "Adam's beta1 and beta2, for adamw, lamb and muon (default: by the task)", None
    )
    eps: float | None = option("Adam's epsilon, for adamw, lamb and muon (default: 1e-8)", None, least=1e-30)
    bias_correction: bool | None = option("Adam's bias correction, for adamw, lamb and muon (default: on)", None)
    momentum: float | None = option(
        "momentum factor of the optimizers momentum, muon and thor (default: 0.9; muon 0.95)", None, least=0, below=1
    )
    damping: float | None = option("THOR's initial damping (default: 0.007035)", None, least=1e-12)
    end_damping: float | None = option("THOR's final damping (default: 1e-6)", None, least=1e-12)
    damping_power: float | None = option("exponent of the decay of THOR's damping (default: 4)", None, least=0)
    damping_steps: int | None = option("number of steps in which THOR's damping decays (default: 30000)", None, least=1)
    refresh_every: int | None = option(
        "number of steps between two updates of THOR's factors (default: 100)", None, least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.betas and not (len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)):
            raise UserError(f"--betas is {list(self.betas)}. Give two numbers of at least 0 and below 1.")


@dataclass(frozen=True, kw_only=True)
class LossScaleOptions(Section):
    initial: float | None = option(
        "initial loss scale, which the loss is multiplied by (default: 65536 in fp16, else none)",
        None,
        flag="--loss-scale",
        least=1,
        free=True,
    )
    fixed: bool = option("never change the loss scale", False, flag="--fixed-loss-scale", free=True)
    factor: float = option(
        "factor by which the loss scale falls after an overflow, and rises",
        2.0,
        flag="--loss-scale-factor",
        least=1,
        free=True,
    )
    window: int = option(
        "number of steps without an overflow after which the loss scale rises",
        1000,
        flag="--loss-scale-window",
        least=1,
        free=True,
    )


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(Section):
    save_every: int | None = option("also save a checkpoint every this many steps", None, least=1, free=True)
    save_minutes: float = option(
        "save a checkpoint when this many minutes have passed since the last", 30.0, least=0, free=True
    )
    keep_last: int = option("number of checkpoints to keep beside the best; 0 saves none", 2, least=0, free=True)
    keep_every: int | None = option(
        "save a checkpoint every this many steps, and never delete those", None, least=1, free=True
    )
    time_limit: str | None = option(
        "save a checkpoint and exit after this long: 90s, 50m, 3.5h, 2d or 3:50:00", None, free=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.seconds or self.save_every or self.keep_every) and not self.keep_last:
            raise UserError("--keep-last 0 turns checkpoints off, and other flags ask for them. Give 1 or more.")

    @property
    def seconds(self) -> float | None:
        """The time limit, or None if there is none."""
        if self.time_limit is None:
            return None
        with_unit = re.fullmatch(r"(\d+(?:\.\d+)?)([smhd]?)", self.time_limit)
        if with_unit:
            return float(with_unit[1]) * _SECONDS_IN[with_unit[2]]
        on_clock = re.fullmatch(r"(\d+):(\d\d):(\d\d)", self.time_limit)
        if on_clock:
            return int(on_clock[1]) * 3600 + int(on_clock[2]) * 60 + int(on_clock[3])
        raise UserError(f"--time-limit is {self.time_limit!r}. Give one such as 90s, 50m, 3.5h, 2d or 3:50:00.")


@dataclass(frozen=True, kw_only=True)
class MachineOptions(Section):
    device: Literal["cpu", "cuda", "mps"] | None = option(
        "device to run on (default: the fastest present)", None, free=True
    )
    precision: Precision | None = option(
        "precision of the arithmetic; bf16 and fp16 are mixed precision (default: bf16 where it is native)",
        None,
        free=True,
    )
    gpu_precision: Precision | None = option(
        "precision on a GPU, with fp32 on a CPU, in place of --precision", None, free=True
    )
    micro_tokens: int | None = option(
        "micro-batch size in tokens, which decides gradient accumulation and memory; changes only rounding and dropout",
        None,
        least=1,
        free=True,
    )
    share_prefixes: bool = option(
        "compute a prefix that several sequences of a step have, such as a system prompt, only once; changes only "
        "rounding and dropout",
        True,
        free=True,
    )
    context_parallel: int = option(
        "context parallelism, for long sequences: split each micro-batch's tokens over this many ranks",
        1,
        least=1,
        free=True,
    )
    require_packed: bool = option(
        "stop if the model fails the probe of packed attention, instead of padding", False, free=True
    )
    cache_dir: str | None = option(CACHE_HELP, None, free=True)

    def without_training(self) -> "MachineOptions":
        """Return just the options of this class, for a model that is not trained."""
        return MachineOptions(**{field.name: getattr(self, field.name) for field in fields(MachineOptions)})


@dataclass(frozen=True, kw_only=True)
class TrainingMachineOptions(MachineOptions):
    activation_checkpointing: bool | None = option(
        "gradient checkpointing: recompute each layer's activations to save memory (default: where memory needs it)",
        None,
        free=True,
    )
    activation_checkpointing_mode: CheckpointingMode | None = option(
        "checkpoint activations in this way: full recomputes all of a layer; selective keeps its matrix products, and "
        "is faster (default: full if the flag above is given, else the fastest that fits)",
        None,
        free=True,
    )
    compile: bool | None = option("torch.compile the layers (default: in long runs on CUDA)", None, free=True)
    shard: bool = option(
        "shard weights and optimizer state with FSDP, over the ranks of as few machines as can hold them",
        False,
        free=True,
    )
    shard_size: int | None = option(
        "hybrid sharding: shard inside groups of this many ranks, each group with a copy of the model",
        None,
        least=1,
        free=True,
    )
    profile: bool = option("write a torch.profiler trace of a few steps into the run's folder", False, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.activation_checkpointing is False and self.activation_checkpointing_mode:
            raise UserError(
                "--activation-checkpointing-mode is given, and activation checkpointing is turned off. Add "
                "--activation-checkpointing, or leave the mode out."
            )

    @property
    def is_sharded(self) -> bool:
        """Whether either flag asks for sharding."""
        return self.shard or self.shard_size is not None

    @property
    def checkpointing(self) -> CheckpointingMode | None:
        """How activations are checkpointed, or None if nothing asks for that."""
        return self.activation_checkpointing_mode or ("full" if self.activation_checkpointing else None)

    def with_checkpointing(self, mode: CheckpointingMode | None) -> Self:
        """Return these options with that decided."""
        named = mode if mode == "selective" else None  # The flag alone means full.
        return replace(self, activation_checkpointing=mode is not None, activation_checkpointing_mode=named)
