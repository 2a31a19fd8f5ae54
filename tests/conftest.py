import gc
import json
import os

import pytest

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# No test may find real credentials or a real bucket, or ask a cloud's metadata service for them.
os.environ.update(
    AWS_ENDPOINT_URL="invalid",
    AWS_ACCESS_KEY_ID="dummy",
    AWS_SECRET_ACCESS_KEY="dummy",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
)
# Nor may a tracker call home.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", MLFLOW_DISABLE_TELEMETRY="true")
os.environ.pop("MLFLOW_TRACKING_URI", None)


def pytest_make_parametrize_id(val):
    """An archive holds its time of making, and workers that name a test differently refuse to start."""
    return "bytes" if isinstance(val, bytes) else None


def pytest_collection_finish():
    """torch and transformers leave a million objects, which every full collection would walk again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    import huggingface_hub.constants

    monkeypatch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)  # Downloaded models stay where they are.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell. A test that fails a write puts its own function here."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama's folder, with a ChatML tokenizer."""
    from tests.support import save_model

    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """A tiny BERT's folder, with its pooler and next-sentence head."""
    from tests.encoders import save_encoder

    return save_encoder(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def no_grouped_modules(monkeypatch):
    """A model for which the usual patches fail is then padded at once."""
    from padless.models.probing import probe

    monkeypatch.setattr(probe, "BY_GROUP", probe.PATCHES)
    monkeypatch.setattr(probe, "BY_LENGTH", probe.PATCHES)


@pytest.fixture
def foreign():
    """The folder of other tools' files."""
    from benchmarks.data import FOLDER, VARIABLE

    if not (FOLDER / "foreign").is_dir():
        pytest.skip(f"{VARIABLE} names no folder with real data")
    return FOLDER / "foreign"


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


@pytest.fixture
def s3(monkeypatch):
    """An S3 server on loopback, with the bucket `s3.url`. `s3.before(method, path)` may return an error status."""
    import logging
    import secrets
    import threading
    from types import SimpleNamespace

    import s3fs
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Response

    moto, bucket = DomainDispatcherApplication(create_backend_app), f"bucket-{secrets.token_hex(4)}"
    handle = SimpleNamespace(url=f"s3://{bucket}", before=lambda method, path: None)

    def application(request, respond):
        status = handle.before(request["REQUEST_METHOD"], request["PATH_INFO"])
        return (Response(status=status) if status else moto)(request, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.port}")
    s3fs.S3FileSystem.clear_instance_cache()
    handle.files = s3fs.S3FileSystem(use_listings_cache=False)
    handle.files.mkdir(bucket)
    yield handle
    server.shutdown()
