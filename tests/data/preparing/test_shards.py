"""Preparing that is interrupted, repeated or spread out."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from padless.data.preparing import build, duplicates, groups
from padless.data.readers.read import Reader
from padless.data.store.store import Store
from tests import processes
from tests.support import chat, documents, examples, jsonl, read_jsonl, sentence, stored, texts


def with_small_shards(rank):
    build.BATCH_BYTES, groups.SHARD_BYTES = 5000, 20000


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(build, "BATCH_BYTES", 5000)
    monkeypatch.setattr(groups, "SHARD_BYTES", 20000)
    monkeypatch.setattr("loky.cpu_count", lambda: 1)


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that are read."""
    names, records = [], Reader.records
    monkeypatch.setattr(Reader, "records", lambda self, file: names.append(file.name) or records(self, file))
    return names


def mixed_data():
    Path("data").mkdir()
    records = [
        chat(sentence(9, n), sentence(9, n % 400)) if n % 3 else {"text": sentence(30, n % 400)} for n in range(900)
    ]
    jsonl("data/large.jsonl", [{"text": None} if n % 100 == 0 else record for n, record in enumerate(records)])
    for number in range(60):
        Path(f"data/{number:02d}.txt").write_text(sentence(20, number % 50))
    return "data"


def shards(folder="store"):
    return {file.name: file.stat().st_mtime_ns for file in Path(folder, "shards").glob("*.arrow")}


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def started(llama, out, *flags, ranks=1):
    command = ["prepare", "--data", "data", "--tokenizer", llama, "--out", out, "--deduplicate", *flags]
    return processes.start(*command, ranks=ranks, before=with_small_shards)


@pytest.mark.slow
def test_the_store_is_the_same_for_any_number_of_workers_or_ranks(prepare, llama):
    ledger = prepare(mixed_data(), "--deduplicate")
    prepare("data", "--deduplicate", "--workers", 2, out="workers")
    printed = started(llama, "ranks", "--json", "--workers", 1, ranks=3).wait()
    assert [json.loads(line) for line in printed.splitlines() if line.startswith("{")] == [ledger]
    assert len(shards()) > 10
    assert contents("store") == contents("workers") == contents("ranks")


def test_a_rank_leaves_a_shard_to_its_holder_and_takes_over_if_that_dies(prepare, monkeypatch):
    prepare(mixed_data(), out="whole")
    lock = Path("store/shards", sorted(shards("whole"))[3]).with_suffix(".lock")
    lock.parent.mkdir(parents=True)
    Path("store/.padless").touch()
    script = f"""
import filelock, glob, os, time
lock = filelock.FileLock({str(lock)!r}); lock.acquire(); print(flush=True)
while len(glob.glob("store/shards/*.arrow")) < {len(shards("whole")) - 1}: time.sleep(0.05)
time.sleep(0.3); os._exit(os.path.exists({str(lock.with_suffix(".arrow"))!r}))
"""
    holder = subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE)
    holder.stdout.readline()
    prepare("data")
    assert (holder.wait(), contents("store")) == (0, contents("whole"))


@pytest.mark.slow
def test_a_killed_prepare_leaves_no_store_and_no_worker_and_a_rerun_keeps_its_shards(cli, prepare, llama):
    prepare(mixed_data(), "--deduplicate", out="whole")
    job = started(llama, "store", "--workers", 2)
    job.until(lambda: len(list(Path("store/shards").glob("[!.]*.json"))) >= 3)
    process = psutil.Process(job.processes[0].pid)
    process.send_signal(signal.SIGSTOP)
    workers = process.children()
    job.kill()
    finished = {
        name: when for name, when in shards().items() if Path("store/shards", name).with_suffix(".json").exists()
    }
    assert "is not a whole store" in cli.fails("show", "store")
    assert "is not a whole store" in cli.fails("train", "--model", llama, "--data", "store", "--out", "run")
    prepare("data", "--deduplicate")
    assert (shards().items() > finished.items(), contents("store")) == (True, contents("whole"))
    _, left = psutil.wait_procs(workers, timeout=5)
    assert (len(workers) >= 2, [worker for worker in left if worker.status() != psutil.STATUS_ZOMBIE]) == (True, [])


def test_a_full_disk_at_any_write_leaves_no_store_and_a_rerun_finishes(cli, prepare, monkeypatch):
    data = jsonl("a.jsonl", [*documents([50] * 140), {"text": None}])
    writes, fsync = [], os.fsync

    def failing(descriptor):
        writes.append(descriptor)
        if len(writes) == full_at:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    full_at = 0
    prepare(data, out="whole")
    assert len(writes) > 6
    for full_at in range(1, len(writes) + 1):
        writes.clear()
        assert "No space left on device" in prepare.fails(data, out=f"s{full_at}")
        assert "is not a whole store" in cli.fails("show", f"s{full_at}")
        prepare(data, out=f"s{full_at}")
        assert contents(f"s{full_at}") == contents("whole")


def test_a_new_file_redoes_only_the_shards_near_it_and_nothing_else_is_read(prepare, opened):
    Path("data").mkdir()
    for number in range(0, 600, 2):
        Path(f"data/{number:03d}.txt").write_text(sentence(20, number))
    prepare("data")
    before, opened[:] = shards(), []
    prepare("data")
    assert (opened, shards()) == ([], before)
    Path("data/011.txt").write_text("new")
    prepare("data")
    assert ("data/011.txt" in opened, len(opened) < 60, len(before.items() - shards().items()) <= 4) == (True,) * 3
    assert (texts("store"), len(before) > 20) == ([file.read_text() for file in sorted(Path("data").iterdir())], True)
    assert len(shards()) == len(Store(Path("store")).manifest.shards)


def test_the_cache_of_train_and_eval_keeps_its_shards_too(cli, llama, opened):
    Path("data").mkdir()
    jsonl("data/a.jsonl", documents([100] * 50))
    cli("eval", "--model", llama, "--data", "data")
    jsonl("data/b.jsonl", documents([5]))
    assert cli.json("eval", "--model", llama, "--data", "data")["data"]["ledger"]["records_kept"] == 51
    assert opened == ["data/a.jsonl", "data/b.jsonl"]


def test_after_a_malformed_record_skipping_keeps_the_shards_and_stopping_stops_again(prepare):
    data = jsonl("a.jsonl", [*documents([50] * 300), {"text": 1}])
    assert "a.jsonl:301: " in prepare.fails(data)
    before = shards()
    assert prepare(data, "--on-error", "skip")["records_dropped"] == {"malformed": 1}
    assert (shards().items() >= before.items(), len(before) > 1) == (True, True)
    assert "a.jsonl:301: " in prepare.fails(data)


def test_the_first_fault_is_the_one_named_whatever_the_workers(prepare):
    data = jsonl("a.jsonl", [*documents([50] * 300), {"text": 1}, *documents([50] * 40)])
    Path("b.txt").write_bytes(b"\xff")
    assert prepare.fails(data, "b.txt", "--workers", 2) == prepare.fails(data, "b.txt", "--workers", 1)
    assert "a.jsonl:301: " in prepare.fails(data, "b.txt")


def test_duplicates_are_dropped_across_shards_and_listed_in_order(monkeypatch):
    monkeypatch.setattr(duplicates, "SORTED_AT_ONCE", 100)
    draws = random.Random(0)
    found = [sentence(40, draws.randrange(200)) * (draws.random() < 0.95) for _ in range(600)] + [sentence(40, 1)] * 300
    store = stored(jsonl("a.jsonl", [{"text": text} for text in found]), deduplicate=True)
    unique = [text for text in dict.fromkeys(found) if text]
    dropped = [
        (n + 1, "duplicate" if text else "empty") for n, text in enumerate(found) if not text or text in found[:n]
    ]
    assert texts(store) == unique
    assert [(entry["line"], entry["reason"]) for entry in read_jsonl(store.folder / "dropped.jsonl")] == dropped
    assert [int(store.place(n).rpartition(":")[2]) for n in range(len(store))] == [found.index(t) + 1 for t in unique]
    assert (store.ledger.records_read, store.ledger.tokens) == (900, sum(len(ids) for ids, _ in examples(store)))


def test_a_chat_with_other_targets_is_no_duplicate():
    record, other = chat("a", "b", "c", "d"), chat("a", "b", "c", "d")
    other["messages"][1]["weight"] = 0
    assert len(stored(jsonl("a.jsonl", [record, other, record]), deduplicate=True)) == 2


def test_ranks_cannot_share_standard_input(prepare, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "standard input: cannot be shared" in prepare.fails("-")
