"""The guides and the README, followed in order from an empty folder.

A tiny model lies in a folder that has the name of each real one, so the commands stay as they are printed. Only the
runs are made shorter.
"""

import io
import json
import runpy
import sys
from pathlib import Path

import pytest

import padless
from padless.cli.flags import read_command
from tests import processes
from tests.encoders import save_encoder
from tests.pages import EXAMPLES, GUIDES, ROOT, arguments, blocks, lines, name_of, spans, words
from tests.support import read_jsonl, save_model, sentence, stock_tokenizer
from tests.translators import TINY

RECORDS = 30
STEPS = 3


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    for name, tokenizer in {"SmolLM2-135M": stock_tokenizer(template=None), "SmolLM2-135M-Instruct": None}.items():
        save_model(folder / "HuggingFaceTB" / name, tokenizer=tokenizer, max_position_embeddings=2048)
    save_encoder(folder / "google-bert" / "bert-base-uncased", max_position_embeddings=512)
    return folder


@pytest.fixture
def follow(stand_ins, cli, monkeypatch):
    """Runs a line of the shell, which must succeed."""
    for owner in stand_ins.iterdir():
        Path(owner.name).symlink_to(owner)

    def run(line):
        program, *given = words(line)
        if program == "python":
            monkeypatch.setattr(sys, "argv", given)
            runpy.run_path(given[0], run_name="__main__")
            for file in Path().glob("*.*"):
                if given[0].endswith("sample_data.py") and file.suffix != ".txt":
                    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:RECORDS]))
        elif program == "torchrun":
            launch(shortened(arguments(line)))
        else:
            assert program in ("padless", "echo"), line
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(f"{given[0]}\n".encode())))
            cli(*shortened(arguments(line)))

    return run


def shortened(given):
    """A time limit, if there is one, ends the run early."""
    if given[0] != "train":
        return given
    shorter = [*given, "--steps", str(STEPS)]
    if read_command(given)[1].model.name.startswith("transformer-"):
        shorter += TINY
    if "--time-limit" in given:
        shorter += ["--time-limit", "0.001s"]
    return shorter


def launch(given):
    """On two ranks. `torchrun` itself has tests of its own."""
    printed = processes.run(*given, "--device", "cpu", ranks=2)
    assert ("Stopped by" in printed) == ("--time-limit" in given), printed


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "guide",
    [pytest.param(guide, marks=[pytest.mark.slow] if "scale-out" in guide.name else []) for guide in GUIDES],
    ids=name_of,
)
def test_a_guide_ends_in_a_model(guide, follow, prepare):
    namespace = {"__name__": "__main__"}
    for language, block in blocks(guide):
        if language == "sh":
            for line in lines(block):
                follow(line)
        elif language == "python":
            exec(block, namespace)
        elif language == "jsonl":
            Path("shown").write_text(block, encoding="utf-8")
            assert prepare("shown", out="shown-store")["records_kept"] == len(lines(block))
    assert [*Path().glob("*/model/model.safetensors"), *Path().glob("*/model.safetensors")]
    for metrics in Path().glob("*/metrics.jsonl"):
        assert [line["step"] for line in read_jsonl(metrics)] == list(range(1, STEPS + 1))


def test_the_readme_ends_in_a_model(follow):
    """On its sample chats. `padless demo` has a test of its own."""
    follow(f'python "{EXAMPLES}/sample_data.py" support')
    for language, block in blocks(ROOT / "README.md"):
        if language == "python":
            exec(block, {"__name__": "__main__"})
            continue
        for line in filter(arguments, lines(block)):
            follow(line)
    assert {file.parts[0] for file in Path().glob("*/model/model.safetensors")} == {"run", "tuned"}


def test_the_page_of_json_keys_names_every_key_of_a_run(llama):
    records = [{"text": sentence(5, seed)} for seed in range(20)]
    padless.train(llama, records, out="run", steps=1, eval_fraction=0.2)
    summary = json.loads(Path("run/run.json").read_text())
    account = summary["held_out"]["held-out"]
    tables = [summary, summary["model"], summary["probe"], summary["time"], summary["evaluations"][0]]
    tables += [account, account["ledger"], account["tally"], read_jsonl(Path("run/metrics.jsonl"))[0]]
    keys = {key for table in tables for key in table if not key.endswith("_seconds")}
    assert keys <= {span.content for span in spans(ROOT / "docs/reference/json.md", "code_inline")}
