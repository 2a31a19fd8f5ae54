"""The stages wired together: one function for each command that needs a model."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from padless.config import defaults
from padless.config.options import (
    DataOptions,
    EvalConfig,
    GenerateConfig,
    MachineOptions,
    ModelOptions,
    TrainConfig,
    VerifyConfig,
)
from padless.encoding.encoder import Encoder
from padless.encoding.tokenizer import Tokenizer
from padless.errors import UserError
from padless.evaluation.generation import complete
from padless.evaluation.scores import Score, score
from padless.files.paths import cache_folder
from padless.files.ranks import world_size
from padless.loading.steps import Step
from padless.models import devices
from padless.models.export import plan_export, source_dtype
from padless.models.layers import checkpoint_activations
from padless.models.source import Source, open_source
from padless.models.weights import load_model
from padless.optim.optimizers import build_optimizer
from padless.optim.schedules import rate
from padless.planning.account import Account, Data, overlap, select
from padless.planning.micro import Layout
from padless.planning.plan import Plan
from padless.preparing.prepare import alike, as_used, open_data, tokenizer_for
from padless.probing.probe import Probed, Verdict, probe
from padless.training import folder, loop


@dataclass(frozen=True)
class Run:
    """A run that has passed every check. It trains as `events` is read, and saves its model at their end."""

    config: TrainConfig  # With every default filled in.
    tokenizer: Tokenizer
    data: Data
    held_out: Data | None
    also_in_training: int  # Of the held-out examples.
    plan: Plan
    steps: int
    verdict: Verdict
    events: Iterator[loop.Stepped | loop.Evaluated]


def train(config: TrainConfig) -> Run | None:
    """None if `config.out` already holds this very run, finished. Nothing is written there until `events` is read."""
    if world_size() > 1:
        raise UserError("padless trains in one process, and was started in several. Start it without torchrun.")
    out = Path(config.out).expanduser()
    folder.check_usable(out)
    source, tokenizer = _open(config.model, config.data)
    max_length = defaults.max_length(config.plan.max_length, source.positions)
    data, held_out = _training_data(config, tokenizer, max_length)
    config, plan, steps = _planned(config, data, max_length)
    save_dtype = config.save_dtype or source_dtype(source)
    config = replace(config, save_dtype=save_dtype)
    identity = folder.identity(config, source, data.store, held_out.store if held_out else None)
    if folder.is_finished(out, identity):
        return None

    model = load_model(source, devices.choose_device(config.machine.device), seed=config.seed, dropout=config.dropout)
    if config.machine.activation_checkpointing:
        checkpoint_activations(model)
    used = as_used(tokenizer, data.store.ledger, data.store.manifest.key)
    export = plan_export(source, model, used, data.store.manifest.stop_ids, save_dtype)
    machine, tokens = config.machine, data.account.tally.tokens_planned * steps // plan.epoch_steps
    compile = devices.compiling_pays(model, tokens) if machine.compile is None else machine.compile
    probed = _probed(
        model, source, machine, max_length, checkpointing=machine.activation_checkpointing, compile=compile
    )
    chosen: dict[str, Any] = {
        "precision": probed.network.precision,
        "micro_tokens": probed.layout.micro_tokens,
        "compile": probed.compiled,
    }
    config = replace(config, machine=replace(machine, device=model.device.type, **chosen))

    options = config.optimizer
    events = loop.train(
        probed.network,
        build_optimizer(probed.network, options),
        steps=steps,
        load=lambda number: Step(data.store, plan.step(number - 1), probed.layout, model.device),
        rate=partial(rate, options=options, steps=steps),
        clip_norm=options.clip_norm,
        seed=config.seed,
        evaluate=partial(_score, probed, held_out) if held_out else None,
        evaluate_every=config.eval.every,
    )
    seen = overlap(held_out, data) if held_out else 0
    summary = {
        "steps": steps,
        "probe": asdict(probed.verdict),
        "data": asdict(data.account),
        "held_out": {**asdict(held_out.account), "also_in_training": seen} if held_out else None,
        "identity": identity,
    }
    recorded = folder.record(out, config, summary, events, partial(export.save, model))
    return Run(config, tokenizer, data, held_out, seen, plan, steps, probed.verdict, recorded)


def evaluate(config: EvalConfig) -> tuple[Score, Account, Verdict]:
    source, tokenizer = _open(config.model, config.data)
    max_length = defaults.max_length(config.max_length, source.positions)
    data = select(open_data(config.data, tokenizer, config.task, cache_folder(config.machine.cache_dir)), max_length)
    probed = _probed(
        load_model(source, devices.choose_device(config.machine.device)), source, config.machine, max_length
    )
    return _score(probed, data), data.account, probed.verdict


def verify(config: VerifyConfig) -> Verdict:
    source = open_source(config.model)
    max_length = defaults.max_length(config.max_length, source.positions)
    model = load_model(source, devices.choose_device(config.machine.device))
    return _probed(model, source, config.machine, max_length).verdict


def generator(config: GenerateConfig) -> Callable[[str], str]:
    """Load the model once, and return a function from a prompt to what the model writes after it."""
    typed = DataOptions(paths=("-",))
    source, tokenizer = _open(config.model, typed)
    model = load_model(source, devices.choose_device(config.device)).eval()
    encoder = Encoder(tokenizer.rules(), typed)
    chat = bool(tokenizer.stock.chat_template) if config.chat is None else config.chat
    return lambda prompt: complete(model, tokenizer, encoder.prompt(prompt, chat=chat), config, source.positions)


def _open(options: ModelOptions, data: DataOptions) -> tuple[Source, Tokenizer]:
    source = open_source(options)
    name = options.tokenizer or (str(source.folder) if source.is_local else options.name)
    tokenizer = tokenizer_for(name, data, trust_remote_code=options.trust_remote_code)
    source.check_tokenizer(tokenizer)
    return source, tokenizer


def _training_data(config: TrainConfig, tokenizer: Tokenizer, max_length: int) -> tuple[Data, Data | None]:
    cache, fraction = cache_folder(config.machine.cache_dir), config.eval.fraction
    opened = partial(open_data, tokenizer=tokenizer, task=config.task, cache=cache, out=Path(config.out).expanduser())
    store = opened(config.data)
    data = select(store, max_length, hold_out=fraction)
    if config.eval.paths:
        return data, select(opened(replace(alike(store, config.data), paths=config.eval.paths)), max_length)
    return data, select(store, max_length, hold_out=fraction, held=True) if fraction else None


def _planned(config: TrainConfig, data: Data, max_length: int) -> tuple[TrainConfig, Plan, int]:
    ledger, selection = data.account.ledger, data.selection
    options = defaults.plan(
        replace(config.plan, max_length=max_length),
        chats=ledger.chats > ledger.documents,
        tokens=selection.tally.tokens_planned,
        longest=selection.longest,
    )
    assert options.step_tokens
    plan = Plan(selection, options.step_tokens, config.seed)
    steps = min(limit for limit in (options.steps, (options.epochs or 0) * plan.epoch_steps) if limit)
    optimizer = defaults.optimizer(config.optimizer, from_scratch=config.model.from_scratch, steps=steps)
    return replace(config, plan=options, optimizer=optimizer), plan, steps


def _probed(
    model: Any,
    source: Source,
    machine: MachineOptions,
    max_length: int,
    *,
    checkpointing: bool = False,
    compile: bool = False,
) -> Probed:
    device = model.device
    devices.tune_process(device)
    precision = devices.choose_precision(machine.precision, device)
    micro_tokens = machine.micro_tokens or devices.choose_micro_tokens(model, precision, checkpointing=checkpointing)
    layout = Layout(micro_tokens, barrier=source.rope_barrier, few_sizes=device.type != "cpu")
    return probe(
        model,
        source.options.name,
        precision,
        layout,
        max_length,
        require_packed=machine.require_packed,
        compile=compile,
    )


def _score(probed: Probed, data: Data) -> Score:
    plan = Plan(data.selection, defaults.DOCUMENT_STEP_TOKENS, seed=0)
    device = probed.network.model.device
    return score(
        probed.network, (Step(data.store, plan.step(n), probed.layout, device) for n in range(plan.epoch_steps))
    )
