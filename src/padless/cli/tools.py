"""What is done with a model beside training it."""

from collections.abc import Callable
from dataclasses import replace

from padless.cli.generate import complete
from padless.config.commands import EvalConfig, GenerateConfig, VerifyConfig
from padless.config.options import DataOptions
from padless.data.encoding.encoder import Encoder
from padless.data.preparing.opening import open_data
from padless.data.preparing.prepare import demonstrated_within
from padless.data.store.copies import store_folder
from padless.distributed.ranks import Ranks, joined
from padless.errors import warn
from padless.files.inputs import SCORING
from padless.files.paths import cache_folder
from padless.models.decoding import saved_search
from padless.models.devices import borrowed, choose_device
from padless.models.finding import find_model, find_source, max_length_of
from padless.models.layers import positions_of
from padless.models.probing.probe import ProbeResult
from padless.models.weights import empty_model, load_model
from padless.planning.account import Account, max_length_for, select
from padless.tasks.translation.sides import settings_in
from padless.training.checks import check_evaluation
from padless.training.evaluator import HELD_OUT, Scorer, TextScorer
from padless.training.model_setup import Recipe, build
from padless.training.scores import Score


def evaluate(config: EvalConfig) -> tuple[Score, Account, ProbeResult]:
    machine, cache = config.machine, cache_folder(config.machine.cache_dir)
    check_evaluation(config, cache)
    device = choose_device(machine.device)
    with borrowed(device), joined(device) as ranks:
        source, tokenizer = find_model(config.model, config.task, cache, config.data)
        given = config.max_length or settings_in(tokenizer.files).get("max_length")
        positions = positions_of(empty_model(source))
        if source.options.from_scratch:
            warn(f"{config.model.name} is scored with random weights.")
        store = open_data(demonstrated_within(config.data, given or positions, cache), tokenizer, cache, SCORING)
        max_length = max_length_for([store], given, positions)
        data = select(store, max_length, config.masking)
        built = build(source, machine, device, ranks, max_length, Recipe(pairs=config.masking.next_sentence))
        if not machine.micro_tokens:  # Scoring keeps no activations, so it needs less than the probe's gradients took.
            built = replace(built, layout=replace(built.layout, micro_tokens=min(built.layout.micro_tokens, 8192)))
        scorer = Scorer(built, {HELD_OUT: data}, device)
        if config.task != "translation":
            return scorer.losses(), data.account, built.verdict
        files = {} if store_folder(config.data.paths[0], cache) else {HELD_OUT: config.data}
        search = saved_search(source, config.search, config.given)
        texts = TextScorer(scorer, tokenizer, search, max_length, files)
        return texts(("bleu", "chrf"), None, lambda _: None), data.account, built.verdict


def verify(config: VerifyConfig) -> ProbeResult:
    source = find_source(config.model, config.task, cache_folder(config.machine.cache_dir))
    device, max_length = choose_device(config.machine.device), max_length_of(source, config.max_length)
    recipe = Recipe(pairs=config.masking.next_sentence)
    with borrowed(device):
        return build(source, config.machine, device, Ranks(), max_length, recipe).verdict


def generator(config: GenerateConfig) -> Callable[[str], str]:
    """Load the model once, and return a function from a prompt to what the model writes after it."""
    typed = DataOptions(paths=("-",))
    source, tokenizer = find_model(config.model, "causal", cache_folder(config.cache_dir), typed)
    model = load_model(source, choose_device(config.device)).eval()
    encoder = Encoder(tokenizer.rules(), typed)
    chat = bool(tokenizer.hf_tokenizer.chat_template) if config.chat is None else config.chat
    return lambda prompt: complete(model, tokenizer, encoder.prompt(prompt, chat=chat), config, positions_of(model))
