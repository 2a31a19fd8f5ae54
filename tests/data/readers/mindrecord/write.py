"""Makes files.tar.xz, beside this script, with MindSpore's own writer. Run it where `mindspore` is installed.

The schemas are those of MindSpore's scripts for BERT's data. The ids are made up, and values.json holds what went in.
"""

import json
import os
import random
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from mindspore.mindrecord import FileWriter

ARCHIVE = Path(__file__).resolve().with_name("files.tar.xz")
CLS, SEP, MASK, PREDICTIONS = 2, 3, 4, 5
IDS = [5, 6, 127, 128, 255, 256, 32767, 32768, 40000]  # On both sides of what one and two bytes hold.


def example(draws, length):
    def padded(values, size):
        return values + [0] * (size - len(values))

    first = draws.choices(IDS, k=draws.randint(2, 6))
    second = draws.choices(IDS, k=draws.randint(2, 6))
    ids = [CLS, *first, SEP, *second, SEP]
    words = [place for place, token in enumerate(ids) if token in IDS]
    positions = sorted(draws.sample(words, draws.randint(1, 4)))
    return {
        "input_ids": padded([MASK if place in positions else token for place, token in enumerate(ids)], length),
        "input_mask": padded([1] * len(ids), length),
        "segment_ids": padded([0] * (len(first) + 2) + [1] * (len(second) + 1), length),
        "masked_lm_positions": padded(positions, PREDICTIONS),
        "masked_lm_ids": padded([ids[place] for place in positions], PREDICTIONS),
        "masked_lm_weights": padded([1.0] * len(positions), PREDICTIONS),
        "next_sentence_labels": [draws.randint(0, 1)],
    }


def arrays(record, integers):
    return {name: {"type": "float32" if "weights" in name else integers, "shape": [-1]} for name in record}


def write(name, records, schema, shards=1):
    """Six records at a time, with the smallest header and pages that MindSpore allows."""
    Path(name).parent.mkdir()
    writer = FileWriter(name, shard_num=shards)
    writer.set_header_size(2**14)
    writer.set_page_size(2**15)
    writer.add_schema(schema)

    def typed(name, value):
        return np.array(value, schema[name]["type"]) if "shape" in schema[name] else value

    for start in range(0, len(records), 6):
        writer.write_raw_data([{name: typed(name, row[name]) for name in row} for row in records[start : start + 6]])
    writer.commit()
    return records


def main():
    draws = random.Random(0)
    short = [example(draws, 18) for _ in range(12)]
    long = [example(draws, 512) for _ in range(40)]
    labelled = [{"input_ids": [5, 128, 40000], "labels": [-100, 128, 40000], "id": 7}]
    scalar = [short[0] | {"next_sentence_labels": 1}]
    scalar_schema = arrays(short[0], "int32") | {"next_sentence_labels": {"type": "int32"}}
    values = {
        "shards": write("shards/bert.mindrecord", short, arrays(short[0], "int64"), shards=3),
        "pages": write("pages/wiki_00", long, arrays(long[0], "int32")),
        "ids": write("ids/a.mindrecord", [{"input_ids": IDS}, {"input_ids": [9, 8]}], arrays(["input_ids"], "int32")),
        "labels": write("labels/a.mindrecord", labelled, arrays(labelled[0], "int64") | {"id": {"type": "int32"}}),
        "scalar": write("scalar/a.mindrecord", scalar, scalar_schema),
    }
    Path("values.json").write_text(json.dumps(values))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in (*values, "values.json"):
            archive.add(name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
