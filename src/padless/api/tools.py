"""What is done with a model beside training it."""

from collections.abc import Callable
from dataclasses import replace

import torch

from padless.api.networks import Built, build, find_source, find_tokenizer, max_length_of
from padless.config import defaults
from padless.config.options import DataOptions, EvalConfig, ExportConfig, GenerateConfig, ModelOptions, VerifyConfig
from padless.encoding.encoder import Encoder
from padless.errors import UserError, warn
from padless.evaluation.generation import complete
from padless.evaluation.scores import Score, score
from padless.files import hub
from padless.files.folders import open_folder
from padless.files.paths import cache_folder
from padless.loading.feed import Feed
from padless.loading.steps import Step
from padless.models.devices import choose_device
from padless.models.export import Export
from padless.models.layers import positions_of
from padless.models.source import open_source
from padless.models.weights import allocate, empty_model, load_model
from padless.planning.account import Account, Data, select
from padless.planning.plan import Plan
from padless.planning.tables import write_parquet
from padless.preparing.prepare import open_data
from padless.probing.probe import Verdict
from padless.store.copies import store_folder
from padless.store.store import Store
from padless.training import checkpoints
from padless.training.folder import MODEL_MARK
from padless.training.ranks import Ranks, joined


def evaluate(config: EvalConfig) -> tuple[Score, Account, Verdict]:
    machine, cache = config.machine, cache_folder(config.machine.cache_dir)
    with joined(device := choose_device(machine.device)) as ranks:
        source = find_source(config.model, config.task, cache)
        max_length = max_length_of(source, config.max_length)
        data = select(open_data(config.data, find_tokenizer(source, config.data), cache), max_length, config.masking)
        built = build(source, machine, device, ranks, max_length, pairs=config.masking.next_sentence)
        if not machine.micro_tokens:  # Scoring keeps no activations, so it needs less than the probe's gradients took.
            built = replace(built, layout=replace(built.layout, micro_tokens=min(built.layout.micro_tokens, 8192)))
        return scored(built, data, device), data.account, built.verdict


def scored(built: Built, data: Data, device: torch.device, before_pass: Callable[[], None] = lambda: None) -> Score:
    plan, ranks = Plan(data.selection, defaults.DOCUMENT_STEP_TOKENS, seed=0), built.parallel.ranks
    pieces = map(plan.step, range(plan.epoch_steps))
    place = (built.layout, device, ranks.rank, ranks.size)
    steps = (Step(data.store, data.selection.objective, step, *place, gather=ranks.gather) for step in pieces)
    return score(built.parallel.network, Feed(steps, before_pass), ranks.summed)


def verify(config: VerifyConfig) -> Verdict:
    source = find_source(config.model, config.task, cache_folder(config.machine.cache_dir))
    device, max_length = choose_device(config.machine.device), max_length_of(source, config.max_length)
    return build(source, config.machine, device, Ranks(), max_length, pairs=config.masking.next_sentence).verdict


def generator(config: GenerateConfig) -> Callable[[str], str]:
    """Load the model once, and return a function from a prompt to what the model writes after it."""
    source, typed = find_source(config.model, "causal", cache_folder(config.cache_dir)), DataOptions(paths=("-",))
    tokenizer = find_tokenizer(source, typed)
    model = load_model(source, choose_device(config.device)).eval()
    encoder = Encoder(tokenizer.rules(), typed)
    chat = bool(tokenizer.stock.chat_template) if config.chat is None else config.chat
    return lambda prompt: complete(model, tokenizer, encoder.prompt(prompt, chat=chat), config, positions_of(model))


def export(config: ExportConfig) -> int | tuple[int, Account]:
    """Returns a checkpoint's step or, of a store, the rows written and what became of its tokens."""
    cache = cache_folder(config.cache_dir)
    if (out := open_folder(config.out, cache)).names():
        raise UserError(f"{out}: already holds something. Choose another --out.")
    if store := store_folder(config.folder, cache):
        if config.pack and not config.max_length:
            raise UserError("--pack needs the length of a row. Add --max-length.")
        data, file = select(Store(store), config.max_length or 2**31 - 1), out.local
        if held := len(data.store) - data.selection.tally.examples:
            warn(f"{held:,} examples that the store holds out are not exported.")
        file.parent.mkdir(parents=True, exist_ok=True)
        rows = write_parquet(data, file, config.max_length if config.pack else None)
        out.send(file, "")
        out.forget("")
        return rows, data.account
    about, path = checkpoints.read_named(config.folder, cache, Ranks())
    files = path / checkpoints.ABOUT_MODEL
    options = ModelOptions(name=str(files), trust_remote_code=config.trust_remote_code)
    model = empty_model(open_source(options, about.definition.options["--task"]))
    allocate(model, torch.device("cpu"))
    model.tie_weights()
    checkpoints.load(path, checkpoints.state_of(model))
    dtype = about.definition.options["--save-dtype"]
    with out.writing("", last=MODEL_MARK) as target:
        Export(dtype, hub.read_files(files, ("**/*",))).in_precision(config.save_dtype or dtype).save(
            model, target.resolve()
        )
    return about.progress.step
