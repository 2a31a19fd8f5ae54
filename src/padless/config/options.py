"""Every option of every command. None means that padless derives the value."""

from dataclasses import dataclass
from typing import Literal

from padless.config.tree import Section, option
from padless.errors import UserError

CONFIG_FORMAT = 1

Task = Literal["causal"]
Precision = Literal["fp32", "bf16"]
Schedule = Literal["cosine", "linear", "constant"]
SaveDtype = Literal["fp32", "bf16", "fp16"]
Format = Literal["jsonl", "json", "csv", "tsv", "text", "parquet", "arrow"]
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

_TOKENIZER = "a name on the Hugging Face Hub, a folder, or a tokenizer.json, SentencePiece .model or vocab.txt"
_TASK = "what the model learns"
_REMOTE_CODE = "run the Python code that comes with the model or tokenizer"
_MAX_LENGTH = "most ids in a piece; longer text is split, a longer chat cut (default: 8192, or the model's limit)"


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Section):
    name: str = option("a name on the Hugging Face Hub, a folder, or a config.json", flag="--model")
    tokenizer: str | None = option(_TOKENIZER + " (default: the model's)", None)
    from_scratch: bool = option("start from random weights, taking only the model's config", False)
    trust_remote_code: bool = option(_REMOTE_CODE, False, free=True)


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Section):
    """From files to what each record says. No tokenizer plays a part."""

    paths: tuple[str, ...] = option(
        "files, folders, globs, URLs, or - for standard input; or one store", flag="--data", also=("dataset",)
    )
    format: Format | None = option("of every file (default: by its name, then by its first bytes)", None)
    encoding: str = option("of text that has no byte-order mark, such as cp1252", "utf-8")
    text_unit: Literal["file", "line", "paragraph"] | None = option(
        "what makes one document in plain text (default: file)", None, also=("sample-by", "line-by-line")
    )
    literal_quotes: bool = option('in CSV and TSV, " is text and never encloses a cell', False)
    shape: Shape | None = option("which fields to train on, where a record has several shapes", None)
    text_field: str | None = option("the field, or dotted path, that holds the text or the messages", None)
    prompt_field: str | None = option("the field, or dotted path, that holds the prompt", None)
    answer_field: str | None = option("the field, or dotted path, that holds the answer", None)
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
    chat_template: str | None = option("a Jinja file, or `plain`, in place of the tokenizer's chat template", None)
    template_args: tuple[str, ...] | None = option(
        "NAME=VALUE for the chat template, such as enable_thinking=false", None, also=("chat-template-kwargs",)
    )
    train_on: Literal["answers", "last", "all"] = option("of a chat: every answer, the last, or every token", "answers")
    plain_prompts: bool = option("join prompt and completion as they are, without the chat template", False)
    parse_control_tokens: bool = option("read control tokens typed in the data as tokens, not as text", False)
    lower_case: bool = option("make a WordPiece tokenizer, such as a bare vocab.txt, lower-case its text", False)
    min_characters: int = option("drop a record with fewer, less punctuation and repeated spaces", 0, least=0)
    min_tokens: int = option("drop a record with fewer, special tokens included", 0, least=0)
    deduplicate: bool = option("drop an example whose tokens and targets equal an earlier one's", False)
    workers: int | None = option(
        "processes that tokenize (default: one a core)", None, least=1, free=True, also=("num-proc",)
    )


@dataclass(frozen=True, kw_only=True)
class HeldOutOptions(Section):
    paths: tuple[str, ...] | None = option("data to score before and after training", None, flag="--eval-data")
    fraction: float = option("share of --data to hold out instead", 0.0, flag="--eval-fraction", least=0, below=1)
    every: int | None = option("also score every so many steps", None, flag="--eval-every", least=1, free=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.paths and self.fraction:
            raise UserError("--eval-data and --eval-fraction both name the held-out data. Give one of them.")
        if self.every and not (self.paths or self.fraction):
            raise UserError("--eval-every has nothing to score. Add --eval-data or --eval-fraction.")


@dataclass(frozen=True, kw_only=True)
class PlanOptions(Section):
    max_length: int | None = option(_MAX_LENGTH, None, least=3)
    step_tokens: int | None = option(
        "tokens in a step (default: by the kind and size of the data)", None, least=1, also=("batch-size",)
    )
    epochs: int | None = option("passes over the data (default: 1 for documents, 2 for chats)", None, least=1)
    steps: int | None = option("steps to run; with --epochs, whichever ends first", None, least=1)


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(Section):
    name: Literal["adamw", "momentum"] = option("momentum is plain SGD with 0.9", "adamw", flag="--optimizer")
    lr: float | None = option(
        "the peak rate (default: 2e-5; from scratch 5e-4)", None, least=0, also=("learning-rate",)
    )
    schedule: Schedule = option("the rate after warm-up: to a tenth, to zero, or level", "cosine")
    warmup_steps: int | None = option("steps over which the rate rises (default: 2% of the run)", None, least=0)
    weight_decay: float | None = option("not on norms or biases (default: 0.01; with momentum 0)", None, least=0)
    clip_norm: float = option(
        "limit on the gradient's norm; 0 turns clipping off", 1.0, least=0, also=("max-grad-norm",)
    )


@dataclass(frozen=True, kw_only=True)
class MachineOptions(Section):
    device: Literal["cpu", "cuda", "mps"] | None = option("(default: the fastest present)", None, free=True)
    precision: Precision | None = option("of the arithmetic (default: bf16 where it is native)", None, free=True)
    micro_tokens: int | None = option("tokens in a forward pass; changes no result", None, least=1, free=True)
    require_packed: bool = option("stop if the model fails the probe, instead of padding", False, free=True)
    cache_dir: str | None = option("where prepared data is kept (default: ~/.cache/padless)", None, free=True)


@dataclass(frozen=True, kw_only=True)
class TrainingMachineOptions(MachineOptions):
    activation_checkpointing: bool = option("recompute each layer's activations to save memory", False, free=True)
    compile: bool | None = option("torch.compile the layers (default: in long runs on CUDA)", None, free=True)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Section):
    """Train a model on your files."""

    model: ModelOptions
    data: DataOptions
    out: str = option("a new folder for the model, its metrics and its config", free=True, also=("output-dir",))
    task: Task = option(_TASK, "causal")
    seed: int = option("of the order of the data, new weights and dropout", 0, least=0, below=2**63)
    dropout: float | None = option("every dropout rate of the model (default: its own)", None, least=0, below=1)
    save_dtype: SaveDtype | None = option("of the saved weights (default: the source's; from scratch fp32)", None)
    eval: HeldOutOptions = HeldOutOptions()
    plan: PlanOptions = PlanOptions()
    optimizer: OptimizerOptions = OptimizerOptions()
    machine: TrainingMachineOptions = TrainingMachineOptions()


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(Section):
    """Tokenize files into a store."""

    data: DataOptions
    tokenizer: str = option(_TOKENIZER)
    out: str = option("the store's folder")
    task: Task = option(_TASK, "causal")
    trust_remote_code: bool = option(_REMOTE_CODE, False)


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Section):
    """Train a tokenizer on your files."""

    data: ReadOptions
    out: str = option("a new folder for the tokenizer")
    kind: Literal["bpe", "wordpiece", "unigram"] = option("the algorithm", "bpe", also=("type", "model-type"))
    vocab_size: int = option("most tokens, special ones included", 32000, least=1, below=2**31)
    special_tokens: tuple[str, ...] | None = option("more of them, such as a chat template's", None)
    lower_case: bool = option("lower-case all text", False)


@dataclass(frozen=True, kw_only=True)
class ShowConfig(Section):
    """Print a store's examples, with the trained parts marked."""

    store: str = option("a folder made by `padless prepare`", flag="STORE")
    limit: int | None = option("how many examples (default: 10; with --json, all)", None, least=0)


@dataclass(frozen=True, kw_only=True)
class VerifyConfig(Section):
    """Check that a model gives the same loss and gradients packed as alone."""

    model: ModelOptions
    task: Task = option(_TASK, "causal")
    max_length: int | None = option(_MAX_LENGTH, None, least=3)
    machine: MachineOptions = MachineOptions()


@dataclass(frozen=True, kw_only=True)
class EvalConfig(VerifyConfig):
    """Score a model on data: loss and perplexity over its targets."""

    data: DataOptions


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(Section):
    """Try a model on a prompt."""

    model: ModelOptions
    prompt: str | None = option("(default: each line of standard input)", None)
    chat: bool | None = option("send the prompt as a user's turn (default: if there is a chat template)", None)
    max_new_tokens: int = option("most tokens to write", 256, least=1)
    temperature: float = option("of the sampling; 0 turns it off", 0.0, least=0)
    seed: int = option("of the sampling", 0, least=0, below=2**63)
    device: Literal["cpu", "cuda", "mps"] | None = option("(default: the fastest present)", None)


@dataclass(frozen=True, kw_only=True)
class DemoConfig(Section):
    """Train a tiny model on Python's docstrings, with no download."""

    out: str | None = option("a new folder in which to keep the data and the run (default: keep nothing)", None)
    steps: int = option("steps to run", 200, least=1)
