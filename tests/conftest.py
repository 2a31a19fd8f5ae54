import json
import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    import huggingface_hub.constants

    monkeypatch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)  # Downloaded models stay where they are.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama's folder, with a ChatML tokenizer."""
    from tests.support import save_model

    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def cli(capsys):
    """Run a command that must succeed, and return its standard output; `cli.fails` returns its message."""
    from padless.cli.main import main

    def run(*arguments, status=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert returned == status, out + err
        return err[err.index("padless: ") :] if status else out

    run.fails = lambda *arguments: run(*arguments, status=2)
    run.json = lambda *arguments: json.loads(run(*arguments, "--json"))
    return run


@pytest.fixture
def prepare(cli, llama):
    """`padless prepare` into `store`, giving the ledger; `prepare.fails` gives the message."""

    def run(*data, tokenizer=llama, out="store", run=cli.json):
        return run("prepare", "--tokenizer", tokenizer, "--out", out, "--data", *data)

    run.fails = lambda *data, **others: run(*data, run=cli.fails, **others)
    return run
