"""What every contender trains: the same starting weights, and the same sequences in each step."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.architectures import SMOL_8_LAYERS, Architecture
from benchmarks.corpora import HELD_OUT_RECORDS, Corpus

LR = 5e-4
WEIGHT_DECAY = 0.01
HELD_OUT_TOKENS = 2048  # The shortest held-out sequences are scored, up to so many tokens.
TINY_VOCABULARY = 1024
# A sequence is {"input_ids": ..., "labels": ...}, as transformers takes it. In translation they are the two sides,
# and in classification "labels" holds the one class. A pair is its chosen sequence, and then its rejected one.
Sequence = dict[str, list[int]]
NO_LABEL = -100


@dataclass(frozen=True)
class Workload:
    corpus: Corpus
    architecture: Architecture = SMOL_8_LAYERS
    step_tokens: int = 4096
    max_length: int = 2048
    warm_steps: int = 1  # Run first, and not timed. With none, a short run on other data warms the process.
    timed_steps: int = 1
    profiled_steps: int = 0  # Run last, under the profiler.
    lora_rank: int | None = None
    step_examples: int | None = None  # If given, each step has exactly so many, of about `step_tokens` in all.
    teacher: Architecture | None = None
    lr: float = LR
    is_tiny: bool = False

    @property
    def task(self) -> str:
        return self.architecture.task

    @property
    def steps(self) -> int:
        return self.warm_steps + self.timed_steps + self.profiled_steps

    @property
    def timed(self) -> slice:
        return slice(self.warm_steps, self.warm_steps + self.timed_steps)

    def warm_up(self) -> "Workload":
        """Return the run of one short step that comes first where there are no `warm_steps`."""
        if self.step_examples:
            return replace(self, step_examples=max(2, self.step_examples // 8), timed_steps=1, profiled_steps=0)
        return replace(self, step_tokens=max(self.step_tokens, 1024), timed_steps=1, profiled_steps=0)

    def tiny(self) -> "Workload":
        """Return the same job at a size that only shows that it runs."""
        step_tokens = self.corpus.tiny_step_tokens
        vocab_size = None if self.corpus.tokenizer else TINY_VOCABULARY
        return replace(
            self,
            architecture=self.architecture.tiny(vocab_size),
            teacher=self.teacher and self.teacher.tiny(vocab_size),
            step_examples=self.step_examples and self.corpus.tiny_step_examples,
            step_tokens=step_tokens,
            max_length=min(self.max_length, step_tokens),
            warm_steps=min(self.warm_steps, 1),
            timed_steps=1,
            profiled_steps=min(self.profiled_steps, 1),
            is_tiny=True,
        )


def build(workload: Workload, folder: Path) -> None:
    """Write `model`, which holds a config and a tokenizer but no weights, any `teacher`, and the stores.

    Beside each store, `read_steps` finds padless's own plan of it, for the peers to follow.
    """
    config = workload.architecture.config()
    config.save_pretrained(folder / "model")
    _write_tokenizer(workload, config.vocab_size, folder / "model")
    if workload.teacher:
        workload.teacher.model("cpu", seed=1).save_pretrained(folder / "teacher")
    records = workload.corpus.records(workload.steps * workload.step_tokens, config.vocab_size)
    candidates = records[:-HELD_OUT_RECORDS]
    choose = _first_whole_records if workload.step_examples else _records_that_fit
    chosen = choose(workload, _prepare(workload, candidates, folder / "candidates"))

    steps = _write_steps(workload, [candidates[number] for number in chosen], folder / "train")
    if len(steps) != workload.steps:
        raise ValueError(f"The data makes {len(steps)} steps of {workload.step_tokens:,}, and not {workload.steps}.")
    _write_steps(workload, records[-HELD_OUT_RECORDS:], folder / "held-out")
    if not workload.warm_steps:
        warm_up = workload.warm_up()
        warm_records = _warm_up_records(config.vocab_size)
        if warm_up.step_examples:
            warm_records = [candidates[number] for number in chosen[: warm_up.step_examples]]
        _write_steps(warm_up, warm_records, folder / "warm-up")


def read_steps(store: Path) -> list[list[Sequence]]:
    return json.loads(store.with_suffix(".json").read_text())


def read_held_out(task: str, folder: Path) -> list[Sequence]:
    sequences = [sequence for step in read_steps(folder / "held-out") for sequence in step]
    if task == "reward":
        return sequences
    sequences.sort(key=lambda sequence: len(sequence["input_ids"]))
    ends = np.cumsum([len(sequence["input_ids"]) for sequence in sequences])
    return sequences[: max(1, np.searchsorted(ends, HELD_OUT_TOKENS))]


def token_count(task: str, sequences: list[Sequence]) -> int:
    sides = ("input_ids", "labels") if task == "translation" else ("input_ids",)
    return sum(len(sequence[side]) for sequence in sequences for side in sides)


def _warm_up_records(vocab_size: int) -> list[dict]:
    """Return 1,024 random ids, with a common prefix and few targets."""
    random = np.random.default_rng(0)
    prefix = random.integers(vocab_size, size=128).tolist()
    sequences = [prefix + random.integers(vocab_size, size=128).tolist() for _ in range(4)]
    return [{"input_ids": ids, "labels": [NO_LABEL] * 192 + ids[192:]} for ids in sequences]


def _records_that_fit(workload: Workload, store) -> np.ndarray:
    """Return the numbers of the first records that the steps hold, passing over any that would fill a step alone."""
    indexes = map(store.index, range(store.blocks))
    lengths = np.concatenate([index.lengths - index.cuts if store.ledger.pairs else index.lengths for index in indexes])
    numbers = np.flatnonzero(lengths < 0.9 * workload.step_tokens)
    capacity = workload.steps * workload.step_tokens
    if workload.steps > 1:  # So that a peer that packs fixed rows needs the same number of steps.
        capacity -= workload.step_tokens // 20
    return numbers[lengths[numbers].cumsum() <= capacity]


def _first_whole_records(workload: Workload, store) -> list[int]:
    """Return the numbers of as many records as the steps hold, passing over any that is dropped or cut."""
    lines = _selection(workload, store)[1].block(0, 0).sequences
    examples = lines.examples[lines.sizes == store.index(0).lengths[lines.examples]]
    places = map(store.place, examples[: workload.steps * workload.step_examples].tolist())
    return [int(place.rpartition(":")[2]) - 1 for place in places]


def _selection(workload: Workload, store) -> tuple:
    """Return the splitter that padless takes for the store, and what it keeps of it."""
    from padless.planning.account import select
    from padless.tasks.registry import find_data_spec

    splitter = find_data_spec(workload.task).for_stores([store]).store_splitter(store, workload.max_length)
    return splitter, select(store, splitter).selection


def _prepare(workload: Workload, records: list[dict], store: Path):
    import padless

    file = data.write(store.with_suffix(".jsonl"), records)
    return padless.prepare(file, tokenizer=store.parent / "model", task=workload.task, out=store)


def _write_steps(workload: Workload, records: list[dict], store: Path) -> list[list[Sequence]]:
    """Prepare the store, and write and return the steps that padless plans for it."""
    from padless.planning.plan import Plan

    prepared = _prepare(workload, records, store)
    splitter, selection = _selection(workload, prepared)
    unit = "examples" if workload.step_examples else "tokens"
    plan = Plan(selection, workload.step_examples or workload.step_tokens, seed=0, unit=unit)
    shift = 1 if workload.architecture.family == "causal" else 0  # transformers shifts a causal model's labels itself.
    steps = []
    for number in range(plan.epoch_steps):
        batch = splitter.read(prepared, plan.step(number))
        inputs = batch.source or batch
        all_ids = np.split(inputs.ids, inputs.lengths.cumsum()[:-1])
        all_labels = np.split(batch.labels, batch.lengths.cumsum()[:-1])
        if workload.task == "classification":
            all_labels = [[int(splitter.labels.names[label])] for label in batch.extras["label"]]
        pairs = zip(all_ids, all_labels, strict=True)
        steps.append([{"input_ids": ids.tolist(), "labels": np.roll(labels, shift).tolist()} for ids, labels in pairs])
    store.with_suffix(".json").write_text(json.dumps(steps))
    return steps


def _write_tokenizer(workload: Workload, vocab_size: int, model: Path) -> None:
    """Write the corpus's tokenizer, or else one whose words are the numbers from 1."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    from padless.files import hub
    from padless.tasks.translation import vocabularies

    if workload.corpus.tokenizer:
        hub.write_files(model, hub.read_files(hub.locate(workload.corpus.tokenizer), hub.TOKENIZER_FILES))
        if workload.corpus.template:
            (model / "chat_template.jinja").write_text(workload.corpus.template_text())
        return
    if workload.task == "translation":
        hub.write_files(model, vocabularies.of_words(["</s>", "<unk>", *map(str, range(1, vocab_size - 2))]))
        return
    special = {"eos_token": "<|endoftext|>"}
    if workload.task == "masked":
        special |= {name: f"[{name}]" for name in ("pad_token", "cls_token", "sep_token", "mask_token")}
    tokens = [*special.values(), *map(str, range(1, vocab_size - len(special) + 1))]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(model)
