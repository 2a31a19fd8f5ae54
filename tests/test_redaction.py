"""No password, token or signature of a URL is written or said."""

import base64
import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import padless
from padless.redaction import public_url, redacted
from tests.runs import FP32, RECORDS, broken_off, column, edit_checkpoint
from tests.support import jsonl

SECRET = "hush9"


@pytest.mark.parametrize(
    ("url", "public"),
    [
        ("https://me:hush9@host/d.jsonl?token=hush9", "https://host/d.jsonl"),
        ("https://hush9@host:8/d.jsonl?hush9", "https://host:8/d.jsonl"),
        ("HTTP://me:hu/s@h9@host/my data?a=b/hush9#hush9", "HTTP://host/my data"),
        ("https://host/?to=a@hush9", "https://host/"),
        ("zip://d.jsonl::https://me:hush9@host/d.zip?hush9", "zip://d.jsonl::https://host/d.zip"),
        ("sftp://me:hush9@host/d", "sftp://host/d"),
        ("s3://bucket/data/?signature=hush9", "s3://bucket/data/"),
        ("s3://bucket/part-?.jsonl", None),
        ("https://host/a@b.jsonl", None),
        ("abfs://container@account.dfs.core.windows.net/d", None),
        ("hf://datasets/me/set@main/d.jsonl", None),
    ],
)
def test_a_url_loses_its_secrets_and_nothing_else(url, public):
    assert public_url(url) == (public or url)


def test_text_that_is_trained_on_keeps_its_urls():
    options = {"--templates": ['{"text": "see https://host/?q={word}"}'], "data": {"source_prefix": "https://a?b"}}
    assert redacted(options) == options


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        login = base64.b64decode(self.headers.get("Authorization", "Basic ").partition(" ")[2]).decode()
        self.server.asked.append(self.path)
        return super().send_head() if SECRET in login + self.path else self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path_factory, llama):
    """Serves data and a tokenizer to whoever has the secret, at `server.host`."""
    folder = tmp_path_factory.mktemp("served")
    jsonl(folder / "d.jsonl", [*RECORDS, {"text": ""}])
    shutil.copy(llama / "config.json", folder)
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Guarded, directory=folder))
    server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def files_with_the_secret(folder="."):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return [str(file) for file in files if SECRET in str(file) or SECRET.encode() in file.read_bytes()]


def test_no_file_has_a_secret_and_the_saved_config_goes_on_from_the_store(cli, llama, server, caplog):
    data = ["--data", f"http://me:{SECRET}@{server.host}/d.jsonl?token={SECRET}"]
    data += ["--eval-data", f"a=http://{SECRET}@{server.host}/d.jsonl", f"b=http://{server.host}/d.jsonl?{SECRET}"]
    command = ["train", "--model", llama, *data, "--out", "run", "--step-tokens", 40, *FP32]
    broken_off(*command, after=1)
    server.asked.clear()
    printed = cli("train", "run/run.yaml") + cli("report", "run")
    assert (column("step"), server.asked) == ([1, 2, 3], [])
    assert "Give the whole URL again" in cli.fails("train", "run/run.yaml", "--out", "again")
    assert "already finished" in cli(*command)
    assert files_with_the_secret() == []
    assert SECRET not in printed + caplog.text
    assert f"{server.host}/d.jsonl" in Path("report.html").read_text()


def test_a_model_at_a_url_leaves_no_secret_in_the_cache_or_the_card(cli, llama, server):
    model = ["--model", f"http://{server.host}/config.json?a/{SECRET}", "--from-scratch", "--tokenizer", llama]
    data = f"http://{server.host}/d.jsonl?{SECRET}"
    assert SECRET not in cli("train", *model, "--data", data, "--stream", "--steps", 1, "--out", "run", *FP32)
    assert files_with_the_secret() == []
    assert "| `d.jsonl` |" in Path("run/model/README.md").read_text()


@pytest.mark.parametrize("url", ["http://me:{0}@{1}/absent.jsonl?token={0}", "http://{0}@{1}/absent.jsonl?{0}"])
def test_an_error_names_the_url_without_its_secret(llama, server, url):
    with pytest.raises(padless.UserError, match=f"http://{server.host}/absent.jsonl") as raised:
        padless.prepare(url.format(SECRET, server.host), tokenizer=llama, out="store")
    assert SECRET not in str(raised.value)


def test_a_secret_in_a_checkpoint_of_format_1_serves_its_run_and_goes_no_further(cli, llama, server):
    url = f"http://{server.host}/d.jsonl?{SECRET}"
    command = ["train", "--model", llama, "--data", url, "--step-tokens", 40, "--keep-last", 1, *FP32]
    broken_off(*command, "--eval-data", url, "--out", "run", after=1)
    card = Path("run/checkpoints/step-1/about/README.md")
    card.write_text(card.read_text().replace("d.jsonl", f"d.jsonl?{SECRET}"))
    with edit_checkpoint("run/checkpoints/step-1") as content:
        content |= json.loads(json.dumps(content).replace("#redacted", f"?{SECRET}")) | {"format": 1}
        del content["stores"], content["definition"]["fitted"]
    Path("run/run.json").unlink()
    cli("export", "run/checkpoints/step-1", "--out", "exported")
    assert "Held-out at step 3" in cli(*command, "--from-checkpoint", "run/checkpoints/step-1", "--out", "fork")
    assert "from the checkpoint of step 1" in cli(*command, "--out", "run")
    assert files_with_the_secret() == []
