"""Each command's config."""

import re
from dataclasses import dataclass, field
from typing import Literal

from padless.config.options import (
    CACHE_HELP,
    MAX_LENGTH_HELP,
    REMOTE_CODE_HELP,
    TASKS,
    TOKENIZER_HELP,
    CheckpointOptions,
    DataOptions,
    DistillationOptions,
    HeldOutOptions,
    LoraOptions,
    LossScaleOptions,
    MachineOptions,
    MaskingOptions,
    ModelOptions,
    OptimizerOptions,
    PlanOptions,
    Precision,
    PreferenceOptions,
    ReadOptions,
    SearchOptions,
    SourceOptions,
    Tracker,
    TrainingMachineOptions,
)
from padless.config.tree import Section, option
from padless.errors import UserError

CONFIG_FORMAT = 2

_TASK = "the objective: what the model learns from the data"


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Section):
    """Train a model on your files."""

    model: ModelOptions
    data: DataOptions = DataOptions()
    out: str = option("a folder or URL for the run; the same command resumes it", free=True)
    sources: tuple[SourceOptions, ...] | None = option(
        "a YAML file with a mixture, in place of --data", None, names_input=True
    )
    task: str = option(_TASK, "causal", choices=TASKS)
    z_loss: float = option("weight of the z-loss, the mean square of the logits' log-sum-exp", 0.0, least=0)
    label_smoothing: float = option(
        "label smoothing: spread this share of each target over the vocabulary", 0.0, least=0, below=1
    )
    balance_loss: float | None = option(
        "weight of a mixture of experts' load-balancing loss (default: its config's, if that has output_router_logits)",
        None,
        least=0,
    )
    problem_type: Literal["single-label", "multi-label", "regression"] | None = option(
        "whether a classifier predicts one class, any of several, or a number (default: by the labels)", None
    )
    seed: int = option("random seed of the order of the data, new weights and dropout", 0, least=0, below=2**63)
    dropout: float | None = option(
        "dropout probability everywhere in the model (default: its own)", None, least=0, below=1
    )
    save_dtype: Precision | None = option(
        "data type of the saved weights (default: the source's; from scratch fp32)", None, free=True
    )
    from_checkpoint: str | None = option("fork another run at this checkpoint of it, optimizer state included", None)
    skip_steps: int = option("skip the data of this many steps at the start", 0, least=0)
    trackers: tuple[Tracker, ...] | None = option(
        "experiment trackers that also get the metrics; each is an extra to install", None, free=True
    )
    lora: LoraOptions = LoraOptions()
    eval: HeldOutOptions = HeldOutOptions()
    masking: MaskingOptions = MaskingOptions()
    preference: PreferenceOptions = PreferenceOptions()
    distillation: DistillationOptions = DistillationOptions()
    search: SearchOptions = SearchOptions()
    plan: PlanOptions = PlanOptions()
    optimizer: OptimizerOptions = OptimizerOptions()
    loss_scale: LossScaleOptions = LossScaleOptions()
    checkpoints: CheckpointOptions = CheckpointOptions()
    machine: TrainingMachineOptions = TrainingMachineOptions()
    # The flags that were named, even at their defaults. For the others, a resumed run keeps its own values.
    given: frozenset[str] = field(default=frozenset(), compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sources and self.data.paths:
            raise UserError("--data and --sources both name what to train on. Give one of them.")
        if self.needs_data and not self.sources and not self.data.paths:
            raise UserError("--data is missing. Give what to train on, or a mixture as --sources.")
        lora_flags = self.lora.changed()
        if lora_flags and not self.lora.rank:
            raise UserError(f"{lora_flags[0]} belongs to LoRA. Add --lora-rank, such as 16, or leave it out.")
        if self.optimizer.name == "thor" and self.machine.is_sharded:
            raise UserError("THOR needs each layer's whole gradient. Leave out --shard, or give --optimizer lamb.")
        if self.optimizer.dtype == "8bit" and self.optimizer.name != "adamw":
            raise UserError("--optimizer-dtype 8bit belongs to adamw. Leave it out, or give --optimizer adamw.")
        if self.optimizer.name == "thor" and self.machine.context_parallel > 1:
            raise UserError("THOR needs whole micro-batches. Leave out --context-parallel, or give --optimizer lamb.")
        names = [source.name for source in self.sources or ()]
        for name in names:
            if names.count(name) > 1:
                raise UserError(f"Source {name}: is the name of two sources. Give each its own.")

    @property
    def needs_data(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class OptionalModel(ModelOptions):
    name: str = option(
        "the model, as for train (default: none, so that --tokenizer or a store is needed)", "", flag="--model"
    )


@dataclass(frozen=True, kw_only=True)
class InspectConfig(TrainConfig):
    """Show what `train` would make of the data, without loading any weights."""

    model: OptionalModel = OptionalModel()
    out: str = option("the run's folder, which is never read as data", "", free=True)
    limit: int = option("number of examples to show", 3, least=0, free=True)
    padded_batch: int = option(
        "batch size, in sequences, of the padded trainers whose cost is shown", 8, least=1, free=True
    )
    device_memory: str | None = option(
        "estimate the memory that the run needs on GPUs of this size, such as 80GB; --data may then be left out",
        None,
        free=True,
    )
    devices: int | None = option(
        "number of GPUs for that estimate, in machines of up to 8 (default: 1)", None, least=1, below=2**16, free=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.devices and not self.device_memory:
            raise UserError("--devices needs the memory of each. Add --device-memory, such as 80GB.")
        if self.device_bytes and not self.model.name:
            raise UserError("--device-memory needs a model to fit into it. Add --model.")

    @property
    def needs_data(self) -> bool:
        return not self.device_memory and not self.devices

    @property
    def device_bytes(self) -> int | None:
        """The memory of one device, or None if none is given."""
        if self.device_memory is None:
            return None
        size = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([MG])(I?)B?", self.device_memory.upper())
        if not size or not float(size[1]):
            raise UserError(f"--device-memory is {self.device_memory!r}. Give a size such as 80GB or 24GiB.")
        base = 1024 if size[3] else 1000
        return round(float(size[1]) * base ** (3 if size[2] == "G" else 2))


@dataclass(frozen=True, kw_only=True)
class ReportConfig(Section):
    """Write one HTML page about some runs, finished or not."""

    runs: tuple[str, ...] = option("the --out of a run: a folder or URL", flag="RUN")
    out: str = option("the HTML file to write", "report.html")


@dataclass(frozen=True, kw_only=True)
class CompareConfig(Section):
    """Put runs side by side: the settings that differ, speed, and loss at equal tokens."""

    runs: tuple[str, ...] = option("the --out of two runs or more", flag="RUN")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.runs) < 2:
            raise UserError("There is only one run to compare. Give a second, or use `padless report`.")


@dataclass(frozen=True, kw_only=True)
class CompletionConfig(Section):
    """Print a script that completes padless's commands and flags in a shell."""

    shell: Literal["bash", "zsh"] = option("bash or zsh", flag="SHELL")


@dataclass(frozen=True, kw_only=True)
class ExportConfig(Section):
    """Turn a checkpoint or an adapter into a transformers model, or a store into Parquet."""

    folders: tuple[str, ...] = option(
        "a checkpoint such as run/checkpoints/step-100, several to average, an adapter, or a store", flag="FOLDER"
    )
    out: str = option("a new folder or URL for the model, or a new .parquet file")
    max_length: int | None = option(
        "split or cut a store's examples that have more tokens than this (default: none)", None, least=3
    )
    which: str = option("which of a checkpoint's weights to export: model, smoothed, or such as best-bleu", "model")
    adapter: bool = option("write a LoRA checkpoint's adapter, and not the merged model", False)
    pack: bool = option("pack a store's sequences into rows of --max-length", False)
    save_dtype: Precision | None = option("data type of the saved weights (default: the run's)", None)
    trust_remote_code: bool = option(REMOTE_CODE_HELP, False)
    cache_dir: str | None = option(CACHE_HELP, None)


@dataclass(frozen=True, kw_only=True)
class PrepareConfig(Section):
    """Tokenize files into a store."""

    data: DataOptions
    tokenizer: str | None = option(TOKENIZER_HELP + " (translation: by default one is made)", None)
    out: str = option("the store's folder or URL")
    task: str = option(_TASK, "causal", choices=TASKS)
    trust_remote_code: bool = option(REMOTE_CODE_HELP, False)
    cache_dir: str | None = option(CACHE_HELP, None)


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Section):
    """Train a tokenizer on your files."""

    data: ReadOptions
    out: str = option("a new folder for the tokenizer")
    kind: Literal["bpe", "wordpiece", "unigram"] = option("the tokenizer's algorithm", "bpe")
    vocab_size: int = option("largest vocabulary size, special tokens included", 32000, least=1, below=2**31)
    special_tokens: tuple[str, ...] | None = option("more special tokens, such as a chat template's", None)
    lower_case: bool = option("lower-case all text", False)
    strip_accents: bool = option("remove accents and other marks, as BERT's uncased tokenizer does", False)


@dataclass(frozen=True, kw_only=True)
class ShowConfig(Section):
    """Print a store's examples, with the trained parts marked."""

    store: str = option("a folder or URL made by `padless prepare`", flag="STORE")
    cache_dir: str | None = option(CACHE_HELP, None)
    limit: int | None = option("number of examples to show (default: 10; with --json, all)", None, least=0)


@dataclass(frozen=True, kw_only=True)
class VerifyConfig(Section):
    """Check that a model gives the same loss and gradients packed as alone."""

    model: ModelOptions
    task: str = option(_TASK, "causal", choices=TASKS)
    max_length: int | None = option(MAX_LENGTH_HELP, None, least=3)
    masking: MaskingOptions = MaskingOptions()
    distillation: DistillationOptions = DistillationOptions()
    machine: MachineOptions = MachineOptions()
    given: frozenset[str] = field(default=frozenset(), compare=False)  # As in training.


@dataclass(frozen=True, kw_only=True)
class EvalConfig(VerifyConfig):
    """Score a model on data: loss, perplexity and accuracy and, for translation, BLEU and chrF."""

    data: DataOptions
    preference: PreferenceOptions = PreferenceOptions()
    search: SearchOptions = SearchOptions()


@dataclass(frozen=True, kw_only=True)
class PredictConfig(Section):
    """Run a classifier or a reward model: one line of JSON comes out for each record."""

    model: ModelOptions
    data: DataOptions
    task: str | None = option("how records are read (default: as the model was trained)", None, choices=TASKS)
    max_length: int | None = option(
        "maximum sequence length in tokens (default: as in training, or the model's positions)", None, least=3
    )
    machine: MachineOptions = MachineOptions()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data.paths:
            raise UserError("--data is missing. Give the records to predict, or - for standard input.")


@dataclass(frozen=True, kw_only=True)
class TranslateConfig(Section):
    """Translate lines: one comes out for each that goes in."""

    model: ModelOptions
    files: tuple[str, ...] = option("text to translate, compressed or not (default: standard input)", (), flag="FILE")
    out: str | None = option("a new file for the translations (default: standard output)", None)
    encoding: str = option("character encoding of text that has no byte-order mark, such as cp1252", "utf-8")
    source_lang: str | None = option("code of the source language, for NLLB and mBART (default: as in training)", None)
    target_lang: str | None = option("code of the target language, for NLLB and mBART (default: as in training)", None)
    source_prefix: str | None = option("text to put before every source sentence (default: as in training)", None)
    max_length: int | None = option(
        "a line of more tokens than this is translated in parts (default: as in training)", None, least=3
    )
    search: SearchOptions = SearchOptions()
    device: Literal["cpu", "cuda", "mps"] | None = option("device to run on (default: the fastest present)", None)
    cache_dir: str | None = option(CACHE_HELP, None)
    given: frozenset[str] = field(default=frozenset(), compare=False)  # As in training.


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(Section):
    """Try a model on a prompt."""

    model: ModelOptions
    prompt: str | None = option("the text to continue or answer (default: each line of standard input)", None)
    chat: bool | None = option("send the prompt as a user's turn (default: if there is a chat template)", None)
    max_new_tokens: int | None = option("most tokens to generate (default: the model's limit, or 256)", None, least=1)
    temperature: float | None = option(
        "sampling temperature; 0 is greedy decoding (default: as the model says)", None, least=0
    )
    seed: int = option("random seed of the sampling", 0, least=0, below=2**63)
    device: Literal["cpu", "cuda", "mps"] | None = option("device to run on (default: the fastest present)", None)
    cache_dir: str | None = option(CACHE_HELP, None)


@dataclass(frozen=True, kw_only=True)
class ImportConfig(Section):
    """Print another tool's configuration as YAML for `padless train`."""

    tool: Literal["corenet", "cpm", "mindspore", "marian", "sockeye"] = option(
        "corenet, cpm, mindspore, marian or sockeye; `padless import TOOL --help` says what follows", flag="TOOL"
    )
    words: tuple[str, ...] = ()  # For the tool's own importer to read.


@dataclass(frozen=True, kw_only=True)
class DemoConfig(Section):
    """Train a tiny model on Python's docstrings, with no download."""

    out: str | None = option("a new folder in which to keep the data and the run (default: keep nothing)", None)
    steps: int = option("number of optimizer steps to run", 200, least=1)
