import struct
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from padless.data.readers import megatron
from padless.errors import UserError
from tests.support import chat, documents, examples, jsonl, stored

SEQUENCES, EDGES = [[5, 6, 7], [8, 9], [10, 11, 12, 0], [3, 4]], [0, 2, 3, 4]
DOCUMENTS = [[5, 6, 7, 8, 9], [10, 11, 12, 0], [3, 4]]
TYPES = [(1, "u1"), (2, "i1"), (3, "i2"), (4, "i4"), (5, "i8"), (6, "f8"), (7, "f4"), (8, "u2"), (6, "f4"), (7, "f8")]


def write(code=4, kind="i4", edges=EDGES):
    sizes = np.array(list(map(len, SEQUENCES)), "<i4")
    pointers = (sizes.cumsum() - sizes).astype("<i8") * int(kind[1])
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sizes), len(edges))
    Path("d").mkdir(exist_ok=True)
    Path("d/a.idx").write_bytes(head + sizes.tobytes() + pointers.tobytes() + np.array(edges, "<i8").tobytes())
    Path("d/a.bin").write_bytes(np.concatenate(SEQUENCES).astype(kind).tobytes())


def ids_in(*paths):
    return [ids for ids, _ in examples(stored(*paths))]


@pytest.mark.parametrize(("code", "kind"), TYPES)
def test_every_type_gives_its_documents_as_they_are(code, kind):
    write(code, kind)
    assert ids_in("d/a") == DOCUMENTS


@pytest.mark.parametrize("paths", [["d"], ["d/a.bin"], ["d/a.idx"], ["d/a.bin", "d/a.idx"], ["d/*"], ["d/*.bin"]])
@pytest.mark.parametrize("edges", [EDGES, EDGES[:-1]])
def test_any_way_of_naming_it(paths, edges, monkeypatch):
    monkeypatch.setattr(megatron, "_AT_ONCE", 2)
    write(edges=edges)
    assert ids_in(*paths) == DOCUMENTS


@pytest.mark.parametrize(("name", "size"), [("a.idx", 0), ("a.idx", 20), ("a.idx", 100), ("a.bin", 40)])
def test_a_cut_off_file_is_named(name, size):
    write()
    Path("d", name).write_bytes(Path("d", name).read_bytes()[:size])
    with pytest.raises(UserError, match=r"d/a.idx: (this index is cut off|its .bin has 40 bytes for 44)"):
        stored("d")


def test_a_store_goes_out_as_parquet_and_comes_back_or_is_packed(cli):
    store = stored(jsonl("a.jsonl", [*documents([30, 2, 9]), chat("ping", "pong")]))
    cli("export", store.folder, "--out", "plain.parquet")
    assert examples(stored("plain.parquet")) == examples(store)
    assert "2 rows in packed.parquet" in cli(
        "export", store.folder, "--out", "packed.parquet", "--pack", "--max-length", 40
    )
    found = []
    for row in pyarrow.parquet.read_table("packed.parquet").to_pylist():
        assert row["position_ids"] == [place for size in row["seq_lengths"] for place in range(size)]
        ids, labels = (np.split(row[name], np.cumsum(row["seq_lengths"])[:-1]) for name in ("input_ids", "labels"))
        found += [(a.tolist(), (b != -100).astype(int).tolist()) for a, b in zip(ids, labels, strict=True)]
    assert sorted(found) == sorted(examples(store))
