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

_TASK = "what the model learns"
_REMOTE_CODE = "run the Python code that comes with the model or tokenizer"
_MAX_LENGTH = "most ids in a piece; longer text is split, a longer chat cut (default: 8192, or the model's limit)"


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Section):
    name: str = option("a name on the Hugging Face Hub, a folder, or a config.json", flag="--model")
    tokenizer: str | None = option("a name or folder (default: the model's)", None)
    from_scratch: bool = option("start from random weights, taking only the model's config", False)
    trust_remote_code: bool = option(_REMOTE_CODE, False, free=True)


@dataclass(frozen=True, kw_only=True)
class DataOptions(Section):
    paths: tuple[str, ...] = option(
        "JSONL files (plain or .gz), folders or globs; or one store", flag="--data", also=("dataset",)
    )
    document_end: str | None = option("the token that ends a document (default: the end-of-text token)", None)
    chat_template: str | None = option("a Jinja file to use in place of the tokenizer's chat template", None)
    plain_prompts: bool = option("join prompt and completion as they are, without the chat template", False)
    parse_control_tokens: bool = option("read control tokens typed in the data as tokens, not as text", False)
    on_error: Literal["stop", "skip"] = option("what to do with a malformed record", "stop")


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
    tokenizer: str = option("a name on the Hugging Face Hub, or a folder")
    out: str = option("the store's folder")
    task: Task = option(_TASK, "causal")
    trust_remote_code: bool = option(_REMOTE_CODE, False)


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
