"""The flags, signatures and JSON keys of the first release, on which users' programs rely."""

import json
from pathlib import Path

import pytest

import padless
from padless.cli.flags import COMMANDS
from padless.config.tree import leaves
from tests.release.record import WITH_JSON, keys_of, parameters_of
from tests.release.recorded import RELEASED
from tests.support import read_jsonl


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_a_command_keeps_its_flags_and_their_yaml_keys(command):
    flags = {leaf.flag: ".".join(leaf.path) for leaf in leaves(COMMANDS[command])}
    assert flags.items() >= RELEASED["flags"][command].items()


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_function_keeps_its_parameters_in_their_order(name):
    then, now = RELEASED["signatures"][name], parameters_of(name)
    assert now.items() >= then.items()
    positional = [parameter for parameter, kind in then.items() if kind.startswith("POSITIONAL")]
    assert list(now)[: len(positional)] == positional


@pytest.mark.parametrize("line", WITH_JSON.values(), ids=WITH_JSON)
def test_a_command_keeps_its_json_keys(released, cli, line):
    assert set(RELEASED["keys"][line]) <= set(keys_of(cli.json(*line.split())))


def test_a_run_keeps_the_keys_of_its_summary_and_metrics(released, cli):
    for name in ("documents", "mixture"):
        cli("train", *RELEASED["runs"][name]["flags"].split(), "--out", name)
    assert set(RELEASED["keys"]["run.json"]) <= set(keys_of(json.loads(Path("documents/run.json").read_bytes())))
    assert set(RELEASED["keys"]["metrics.jsonl"]) <= set(keys_of(read_jsonl("mixture/metrics.jsonl")))


def test_the_objects_keep_the_attributes_that_the_manual_shows(released):
    store = padless.prepare("chats.jsonl", tokenizer="llama", out="new")
    loader = padless.Loader(store)
    step = loader.step(0)
    stream = padless.Stream("documents.jsonl", tokenizer="llama")
    shown = {
        "folder ledger __len__ __fspath__": store,
        "epoch set_epoch step ledger dropped state_dict load_state_dict __len__": loader,
        "steps ledger dropped state_dict load_state_dict": stream,
        "tokens targets __len__": step,
        "input_ids position_ids segment_ids labels token_type_ids pair_places pair_labels source cu_seqlens "
        "max_seqlen counts example_ids offsets places piece_labels to": next(iter(step)),
        "model evaluations": padless.train("runs/finished/run.yaml"),
    }
    assert [name for names, owner in shown.items() for name in names.split() if not hasattr(owner, name)] == []
