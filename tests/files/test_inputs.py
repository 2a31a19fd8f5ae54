import functools
import gzip
import http.server
import os
import sys
import threading
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet
import pytest

import padless
from padless.errors import UserError
from tests.support import jsonl, stored, texts


def write(**files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        jsonl(name, [{"text": text}])


def test_a_shard_pattern_names_each_file_and_a_missing_one_is_an_error():
    write(**{f"part-{n:04d}.jsonl": str(n) for n in range(8, 12)}, **{"{a,b}.jsonl": "braces"})
    assert texts(stored("part-{0009..0011}.jsonl", "{a,b}.jsonl")) == ["9", "10", "11", "braces"]
    with pytest.raises(UserError, match=r"part-0012.jsonl: no such file"):
        stored("part-{0008..0012}.jsonl")


def test_the_papers_of_a_data_set_are_not_data_and_a_test_split_is_pointed_out(caplog):
    write(**{"set/data/train.jsonl": "red", "set/data/test.jsonl": "cat", "set/README.md": "no", "set/_SUCCESS": "no"})
    assert texts(stored("set")) == ["cat", "red"]
    assert "set/README.md" in caplog.text
    assert "set/data/test.jsonl is read with the training files" in caplog.text


def test_a_datasets_folder_is_its_saved_files_alone_and_one_split():
    import datasets

    split = datasets.Dataset.from_dict({"text": ["red", "cat", "dog"]})
    datasets.DatasetDict(train=split, test=split).save_to_disk("set", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk("set/train").map(lambda row: {"text": "cached"})
    assert list(Path("set/train").glob("cache-*.arrow"))
    assert texts(stored("set/train")) == ["red", "cat", "dog"]
    with pytest.raises(UserError, match=r"several splits. Name the one to read: set/test, set/train"):
        stored("set")
    Path("set/train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"data-00001-of-00002.arrow: is missing"):
        stored("set/train")


def test_stores_inside_a_folder_of_data_are_not_data(prepare):
    write(**{"a.jsonl": "red"})
    assert [prepare(".", out=out)["records_read"] for out in ("one", "two", "two")] == [1, 1, 1]


def test_a_named_pipe():
    os.mkfifo("pipe")
    threading.Thread(target=jsonl, args=("pipe", [{"text": "red"}]), daemon=True).start()
    assert texts(stored("pipe")) == ["red"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the test's folder, without ranges, and lists what was fetched."""
    fetched = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            fetched.append(self.command)

        def copyfile(self, source, output):
            output.write(source.read(16 if "cut" in self.path else -1))

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as serving:
        threading.Thread(target=serving.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{serving.server_port}", fetched
        serving.shutdown()


def test_urls_are_read_once_until_they_change_and_their_secrets_are_not_kept(prepare, server):
    address, fetched = server
    Path("a 0.jsonl.gz").write_bytes(gzip.compress(b'{"text": "red"}'))
    for number in (1, 2):
        pyarrow.parquet.write_table(pa.table({"text": [f"cat {number}"]}), f"{number}.parquet")
    urls = (f"{address}/a%200.jsonl.gz?token=SECRET", f"{address}/{{1..2}}.parquet")
    prepare(*urls)
    prepare(*urls)
    assert (texts("store"), fetched.count("GET")) == (["red", "cat 1", "cat 2"], 3)
    assert "SECRET" not in Path("store/store.json").read_text()
    Path("a 0.jsonl.gz").write_bytes(gzip.compress(b'{"text": "green"}'))
    prepare(*urls)
    assert texts("store")[0] == "green"


def test_a_missing_or_cut_off_download_is_an_error(prepare, server):
    jsonl("cut.jsonl", [{"text": "red"}, {"text": "cat"}])
    message = prepare.fails(f"{server[0]}/none.jsonl?token=SECRET")
    assert ("none.jsonl: cannot be fetched (404" in message, "SECRET" in message) == (True, False)
    assert "reading it failed" in prepare.fails(f"{server[0]}/cut.jsonl", "--on-error", "skip")


def test_folders_and_globs_of_an_object_store(tmp_path):
    system, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for name in ("b.txt", "a.txt", "deep/c.txt", ".hidden", "d.csv"):
        system.pipe(f"{root}/{name}", f"text\n{name}".encode())
    assert texts(stored(root)) == ["text\na.txt", "text\nb.txt", "d.csv", "text\ndeep/c.txt"]
    assert texts(stored(f"{root}/*.csv", f"{root}/a.txt")) == ["d.csv", "text\na.txt"]
    with pytest.raises(UserError, match="no such file"):
        stored(f"{root}/none*")


@pytest.mark.parametrize(("scheme", "package"), [("s3", "s3fs"), ("gs", "gcsfs")])
def test_a_missing_driver_names_its_install_command(monkeypatch, scheme, package):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)  # If it was loaded before.
    with pytest.raises(UserError, match=rf"pip install .padless\[{scheme}]"):
        stored(f"{scheme}://bucket/a.jsonl")


def test_a_folder_on_s3_is_read_again_only_when_it_changes(s3, prepare):
    pyarrow.parquet.write_table(pa.table({"text": ["cat"]}), "b.parquet")
    s3.files.put_file("b.parquet", f"{s3.url}/data/b.parquet")
    s3.files.pipe(f"{s3.url}/data/a.jsonl.gz", gzip.compress(b'{"text": "red"}'))
    prepare(f"{s3.url}/data")
    asked = []
    s3.before = lambda method, path: asked.append((method, path.rpartition("/")[2]))
    prepare(f"{s3.url}/data")
    assert (texts("store"), ("GET", "b.parquet") in asked) == (["red", "cat"], False)
    s3.files.pipe(f"{s3.url}/data/a.jsonl.gz", gzip.compress(b'{"text": "dog"}'))
    prepare(f"{s3.url}/data")
    assert texts("store") == ["dog", "cat"]
    assert "cannot be fetched (no such file)" in prepare.fails(f"{s3.url}/date", out="other")


def test_backups_checksums_and_scripts_beside_records_are_left_out(caplog):
    write(**dict.fromkeys(("d/a.jsonl", "d/a.jsonl~", "d/a.jsonl.md5", "d/prep.py", "d/LICENSE-APACHE"), "red"))
    assert (texts(stored("d")), "d/a.jsonl.md5" in caplog.text) == (["red"], True)


def test_a_glob_that_the_shell_expands_may_gain_a_file(prepare):
    write(**{"a.jsonl": "red", "b.jsonl": "cat"})
    prepare("a.jsonl")
    prepare("a.jsonl", "b.jsonl")
    assert texts("store") == ["red", "cat"]


def test_paths_from_a_generator_missing_values_and_texts_taken_for_paths(llama):
    import pandas

    write(**{"b.jsonl": "cat", "a.jsonl": "red"})
    assert texts(padless.prepare(Path().glob("*.jsonl"), tokenizer=llama, out="s")) == ["red", "cat"]
    assert texts(padless.prepare(iter([{"text": "a"}, {"text": pandas.NA}]), tokenizer=llama, out="t")) == ["a"]
    with pytest.raises(UserError, match="taken for paths"):
        padless.prepare(["hello world " * 100], tokenizer=llama, out="u")
