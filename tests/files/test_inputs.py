import gzip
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
from padless.files.inputs import Use, expand, identities_in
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


@pytest.mark.parametrize("pattern", ["part-{0..9999999999}.jsonl", "{{1..999}{1..999}{a..z},b}", "{a,b}" * 40])
def test_braces_that_stand_for_too_many_files_are_refused_at_once(pattern):
    with pytest.raises(UserError, match="stands for over 1,000,000 files"):
        expand([pattern])


@pytest.mark.parametrize("scheme", ["", "memory://"])
@pytest.mark.parametrize(
    ("data", "others"),
    [
        (["data/a.jsonl"], ["README.md", "LICENSE-APACHE", "prep.py", "config.yaml"]),
        (["a.jsonl"], ["a.jsonl~", "a.jsonl.md5", "b.jsonl.crdownload", "_old.jsonl"]),
        (["day=1/part-0.parquet"], ["_SUCCESS", "_committed_12", "_temporary/0/part-1.parquet"]),
        (["part-00000"], ["_SUCCESS", "_temporary/0/part-00001"]),
        (["a.txt", "b.txt"], ["desktop.ini", "a.txt~", "Thumbs.db", "#b.txt#", "README.md"]),
        (["_posts/a.md", "index.md", "package.json"], ["index.md~"]),
        (["_internal/_a.py", "_internal/b.py", "main.py"], ["_internal/__pycache__/b.pyc"]),
        (["_2024/a.jsonl"], ["_SUCCESS"]),
        (["a.parquet"], ["_staging/b.parquet"]),
        (["README.md", "__init__.py", "a.py", "b.c"], ["__pycache__/a.pyc", "b.c.orig"]),
    ],
)
def test_what_lies_beside_the_data_is_listed_and_read_only_when_named(tmp_path, caplog, scheme, data, others):
    root = f"{scheme}{tmp_path}/set"
    for name in data + others:
        with fsspec.open(f"{root}/{name}", "wb", auto_mkdir=True):
            pass
    for path in (root, f"{root}/**/*"):
        assert [file.name.partition("/set/")[2] for file in expand([path])] == data
    assert all(f"set/{name}" in caplog.text for name in others)
    assert len(expand([f"{root}/{name}" for name in others])) == len(others)


@pytest.mark.parametrize(
    ("log", "kind"),
    [("_delta_log/0.json", "Delta"), (".hoodie/1.commit", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_a_table_that_keeps_its_deleted_rows_is_refused(log, kind):
    write(**{f"lake/table/{log}": "no", "lake/table/part-0.parquet": "old"})
    with pytest.raises(UserError, match=f"lake/table: is an? {kind} table.*Export its current rows"):
        stored("lake")


def test_a_datasets_folder_is_its_saved_files_alone_and_one_split():
    import datasets

    split = datasets.Dataset.from_dict({"text": ["red", "cat", "dog"]})
    datasets.DatasetDict(train=split, test=split).save_to_disk("set", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk("set/train").map(lambda row: {"text": "cached"})
    assert list(Path("set/train").glob("cache-*.arrow"))
    assert texts(stored("set/train")) == ["red", "cat", "dog"]
    with pytest.raises(UserError, match=r"several splits. Name the one to read: set/test, set/train"):
        stored("set")
    use = Use(held_out=frozenset(identities_in(["set/test"])))
    assert [file.name for file in expand(["set"], use=use)] == [
        f"set/train/data-0000{n}-of-00002.arrow" for n in (0, 1)
    ]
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
