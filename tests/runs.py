"""Small runs, and what they leave in their folders."""

import hashlib
import json
from contextlib import contextmanager
from pathlib import Path

from padless import api
from padless.cli.flags import read_command
from tests.support import documents, read_jsonl

FP32 = ("--device", "cpu", "--precision", "fp32")
RECORDS = documents([30, 2, 9, 17, 1, 12, 5, 21])  # Three steps of about 35 tokens.


def broken_off(*arguments, after):
    """Train as far as this step, saving each, and stop as a crash would."""
    events = api.train(read_command([*map(str, arguments), "--save-every", "1"])[1]).events
    next(event for event in events if event.step == after)
    events.close()


def weights(folder="run/model"):
    return Path(folder, "model.safetensors").read_bytes()


def column(name, out="run"):
    return [line[name] for line in read_jsonl(f"{out}/metrics.jsonl")]


def saved(out="run"):
    return sorted(int(path.name[5:]) for path in Path(out, "checkpoints").glob("step-*"))


@contextmanager
def edit_checkpoint(folder):
    """Yield a checkpoint's manifest, and write it back with fresh checksums."""
    file = Path(folder, "checkpoint.json")
    content = json.loads(file.read_text())
    yield content
    for name in content["checksums"]:
        content["checksums"][name] = hashlib.sha256(Path(folder, name).read_bytes()).hexdigest()
    summed = {key: value for key, value in content.items() if key not in ("format", "checksum")}
    content["checksum"] = hashlib.sha256(json.dumps(summed, sort_keys=True).encode()).hexdigest()
    file.write_text(json.dumps(content))
