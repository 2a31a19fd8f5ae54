"""What the first release wrote opens, and its runs go on to the losses that it reached."""

import json
import re
import shutil
from pathlib import Path

import pytest

import padless
from tests import processes
from tests.release.record import ids_of
from tests.release.recorded import RELEASED
from tests.runs import column
from tests.support import load, read_jsonl

pytestmark = pytest.mark.usefixtures("released")
RUNS = RELEASED["runs"]


def command(name):
    return ["train", *RUNS[name]["flags"].split(), "--out", f"runs/{name}"]


def check_ending(name):
    assert [line["loss"] for line in read_jsonl(f"runs/{name}/metrics.jsonl")] == pytest.approx(
        RUNS[name]["losses"], rel=1e-5
    )
    scores = json.loads(Path(f"runs/{name}/run.json").read_bytes())["evaluations"]
    assert [score["loss"] for score in scores] == pytest.approx(RUNS[name]["scores"], rel=1e-5)
    assert Path(f"runs/{name}/model/model.safetensors").is_file()


@pytest.mark.parametrize("name", RELEASED["stores"])
def test_a_store_opens_whole(cli, name):
    recorded = RELEASED["stores"][name]
    shown = [json.loads(line) for line in cli("show", f"stores/{name}", "--json").splitlines()]
    for example, expected in zip(shown, recorded["examples"], strict=True):
        assert example.items() >= expected.items()
    (account,) = padless.Loader(f"stores/{name}").ledger.values()
    assert vars(account.ledger).items() >= recorded["ledger"].items()


@pytest.mark.parametrize("name", sorted(RUNS.keys() - {"sharded", "reasoning-stream"}))
def test_a_half_finished_run_goes_on(cli, name):
    assert "step 3" in cli(*command(name))
    check_ending(name)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sharded_run_goes_on(ranks):
    assert "step 4" in processes.run(*command("sharded"), ranks=ranks)
    check_ending("sharded")


@pytest.mark.parametrize("name", ["documents", "mixture", "masked", "translation"])
def test_a_runs_yaml_resumes_it(cli, name):
    assert "step 3" in cli("train", f"runs/{name}/run.yaml")
    check_ending(name)


@pytest.mark.parametrize("kind", RELEASED["loaders"])
def test_a_loaders_state_leads_to_the_steps_that_followed(kind):
    recorded = RELEASED["loaders"][kind]
    loader = getattr(padless, kind)(**recorded["arguments"])
    loader.load_state_dict(json.loads(Path(f"{kind}.json").read_bytes()))
    assert ids_of(loader) == recorded["steps"]


@pytest.mark.parametrize("kind", RELEASED["loaders"])
def test_its_data_can_be_grouped_by_prefix_but_not_from_such_a_state(kind):
    arguments = RELEASED["loaders"][kind]["arguments"]
    plain = getattr(padless, kind)(**arguments)
    grouped = getattr(padless, kind)(**arguments, group_by_prefix=True)
    assert sum(step.targets for step in grouped) == sum(step.targets for step in plain)
    with pytest.raises(padless.UserError, match="has group_by_prefix False"):
        grouped.load_state_dict(json.loads(Path(f"{kind}.json").read_bytes()))


@pytest.mark.parametrize("name", ["chats", "mixture"])
def test_a_run_whose_store_is_gone_goes_on_where_its_records_encode_as_they_did(cli, name):
    shutil.rmtree("cache")
    cli(*command(name))
    check_ending(name)


@pytest.mark.parametrize("name", ["reasoning", "documents"])
def test_a_run_whose_store_is_gone_is_told_how_to_fork_where_they_do_not(cli, caplog, name):
    """The first has turns that are now trained apart, and the second held out examples whose copies it trained."""
    shutil.rmtree("cache")
    message, checkpoint = cli.fails(*command(name)), f"runs/{name}/checkpoints/step-3"
    assert "now encode otherwise" in message
    assert f"--from-checkpoint {checkpoint}" in message
    cli(*command(name)[:-1], "fork", "--from-checkpoint", checkpoint)
    assert "the fork reads its data from its start" in caplog.text
    assert [line["step"] for line in read_jsonl("fork/metrics.jsonl")] == [4, 5, 6]


def test_a_stream_whose_records_now_encode_otherwise_is_told_how_to_fork(cli):
    message, checkpoint = cli.fails(*command("reasoning-stream")), "runs/reasoning-stream/checkpoints/step-3"
    assert "encoded its records otherwise" in message
    assert f"another --seed and --from-checkpoint {checkpoint}" in message
    cli(*command("reasoning-stream")[:-1], "fork", "--seed", 1, "--from-checkpoint", checkpoint)
    assert [line["step"] for line in read_jsonl("fork/metrics.jsonl")] == [4, 5, 6]


def test_a_run_whose_files_were_touched_goes_on_from_the_store_that_the_message_names(cli):
    Path("reasoning.jsonl").touch()
    store = re.search(r"began with the store (\S+),", cli.fails(*command("reasoning")))[1]
    cli(*[store if word == "reasoning.jsonl" else word for word in command("reasoning")])
    check_ending("reasoning")


def test_a_checkpoint_is_exported(cli):
    cli("export", "runs/documents/checkpoints/step-3", "--out", "exported")
    assert load("exported").config.hidden_size == 16


@pytest.mark.parametrize("name", ["documents", "reasoning", "mixture", "translation", "stream"])
def test_a_fork_on_unchanged_data_goes_on_as_its_parent_did(cli, name):
    cli(*command(name)[:-1], "fork", "--from-checkpoint", f"runs/{name}/checkpoints/step-3")
    assert column("loss", "fork") == pytest.approx(RUNS[name]["losses"][3:], rel=1e-5)


def test_a_fork_whose_parents_store_is_gone_has_the_vocabulary_of_its_checkpoint(cli):
    shutil.rmtree("cache")
    cli(*command("translation")[:-1], "fork", "--from-checkpoint", "runs/translation/checkpoints/step-3")
    assert column("loss", "fork") == pytest.approx(RUNS["translation"]["losses"][3:], rel=1e-5)


def test_a_finished_run_stays_finished_and_is_reported(cli):
    assert "already finished" in cli("train", "runs/finished/run.yaml")
    cli("report", "runs/finished", "runs/translation", "runs/mixture", "runs/stream", "--out", "page.html")
    assert "runs/finished" in Path("page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("file", "field", "name"),
    [
        ("stores/masked/store.json", "end_id", "masked"),
        ("runs/chats/checkpoints/step-3/checkpoint.json", "metrics_bytes", "chats"),
    ],
)
def test_control_a_stored_field_under_another_name_does_not_open(cli, file, field, name):
    text = Path(file).read_text()
    Path(file).write_text(re.sub(f'"{field}"', '"renamed"', text))
    assert "damaged" in cli.fails(*command(name))
