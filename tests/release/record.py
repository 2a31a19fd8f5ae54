"""Record what a release writes, for every later one to open.

    python -m tests.release.record NAME

Run it in a checkout of the release. NAME.tar.xz gets tiny stores, half-finished runs and loader states. NAME.json gets
what the release then made of them, and the flags, signatures and JSON keys that it had.
"""

import contextlib
import inspect
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import padless
from padless.cli.flags import COMMANDS
from padless.cli.main import main
from padless.config.tree import leaves
from tests.encoders import save_encoder
from tests.support import CHATML, chat, documents, jsonl, read_jsonl, save_model, sentence, stock_tokenizer
from tests.translators import files, sentences

HERE = Path(__file__).parent
FOLDER = Path("/tmp/padless-release")  # Stores and runs hold absolute paths, so the tests need to know it.
STOP_AFTER = 3

# It drops the reasoning of all answers but the last, as Qwen3's does.
FORGETFUL = CHATML.replace("{{ m.content }}", "{{ m.reasoning_content if loop.last }}{{ m.content }}")
SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TRANSLATOR = "d_model=16 num_hidden_layers=1 num_attention_heads=2 intermediate_size=16"
COMMON = "--device cpu --precision fp32 --dropout 0 --steps 6 --step-tokens 96 --max-length 48 --lr 0.01"
RUNS = {
    "documents": "--model llama --data documents.jsonl --eval-fraction 0.25 --eval-every 3 --metrics loss",
    "chats": "--model llama --data chats.jsonl --eval-data held-out.jsonl",
    "reasoning": "--model llama --data reasoning.jsonl --chat-template forgetful.jinja",
    "lora": "--model llama --data chats.jsonl --lora-rank 2",
    "mixture": "--model llama --sources sources.yaml",
    "stream": "--model llama --data documents.jsonl --stream",
    "chat-stream": "--model llama --data chats.jsonl --stream",
    "reasoning-stream": "--model llama --data reasoning.jsonl --chat-template forgetful.jinja --stream",
    "masked": "--model bert --task masked --data stores/masked --next-sentence --whole-word --optimizer lamb",
    "translation": f"--model transformer-tiny --model-config {TRANSLATOR} --source a.en --target a.de --vocab-size 60 "
    "--smoothing 0.1 --label-smoothing 0.1",
    "sharded": "--model llama --data stores/documents --shard",
}
STORES = {
    "documents": "--data documents.jsonl --tokenizer llama --deduplicate",
    "chats": "--data chats.jsonl --tokenizer llama --hold-out 0.2",
    "masked": "--data paragraphs.jsonl --tokenizer bert --task masked",
    "translation": "--source a.en --target a.de --vocab-size 60",
}
LOADERS = {
    "Loader": {"store": "stores/documents", "max_length": 24, "step_tokens": 64, "seed": 5},
    "Stream": {"data": "documents.jsonl", "tokenizer": "llama", "max_length": 24, "step_tokens": 64, "seed": 5},
}
WITH_JSON = {
    "prepare": "prepare --data chats.jsonl --tokenizer llama --out scratch",
    "show": "show stores/translation --limit 1",
    "inspect": "inspect --model llama --data chats.jsonl --eval-data held-out.jsonl",
    "verify": "verify --model llama",
    "eval": "eval --model llama --data chats.jsonl",
    "compare": "compare runs/documents runs/finished",
}


def ids_of(steps):
    return [sorted(number for batch in step for number in batch.input_ids.tolist()) for step in steps]


def keys_of(value, path=""):
    """The dotted path of every key, with the items of a list taken as one."""
    if isinstance(value, list):
        return sorted({key for item in value for key in keys_of(item, path)})
    if not isinstance(value, dict):
        return []
    return sorted(key for name, inner in value.items() for key in [path + name, *keys_of(inner, f"{path}{name}.")])


def parameters_of(name):
    return {each.name: each.kind.name for each in inspect.signature(getattr(padless, name)).parameters.values()}


def _printed(line):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(line.split()) == 0, line
    return out.getvalue()


def _write_inputs():
    save_model("llama", tokenizer=stock_tokenizer(), num_key_value_heads=1, **SMALL)
    save_encoder("bert", **SMALL)
    texts = documents([3 + 7 * n % 31 for n in range(24)])
    jsonl("documents.jsonl", texts + texts[:8])
    chats = [chat(*(sentence(1 + (n + turn) % 3, 9 * n + turn) for turn in range(2 + n % 2 * 2))) for n in range(20)]
    jsonl("chats.jsonl", chats[:16])
    jsonl("held-out.jsonl", chats[16:])
    for record in chats:
        for message in record["messages"][1::2]:
            message["reasoning_content"] = "under the table "
    jsonl("reasoning.jsonl", chats)
    Path("forgetful.jinja").write_text(FORGETFUL)
    jsonl("paragraphs.jsonl", [{"text": "\n".join(sentence(4, n + 50 * m) for m in range(5))} for n in range(16)])
    files(sentences([2 + n % 5 for n in range(40)]))
    Path("sources.yaml").write_text(
        "- {name: web, data: documents.jsonl, share: 0.4}\n- {name: mine, data: chats.jsonl, repeats: 2}\n"
    )


def _train(name, *, stop):
    arguments = ["train", *f"{RUNS[name]} {COMMON} --out runs/{name}".split()]
    if name == "sharded":
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
        program = ["tests.release.record", "--stopping"] if stop else ["padless"]
        subprocess.run([sys.executable, *launcher, "-m", *program, *arguments], check=True)
    else:
        _stopping(arguments) if stop else main(arguments)
    return [line["loss"] for line in read_jsonl(f"runs/{name}/metrics.jsonl")]


def _stopping(arguments):
    """Signal the run as it opens its metrics to write the line of step STOP_AFTER."""
    metrics, armed = Path(arguments[-1], "metrics.jsonl"), [True]

    def watch(event, details):
        if armed and event == "open" and str(details[0]) == str(metrics):
            armed.clear()
            if metrics.exists() and len(metrics.read_bytes().splitlines()) == STOP_AFTER - 1:
                signal.raise_signal(signal.SIGUSR1)
            else:
                armed.append(True)

    sys.addaudithook(watch)
    main(arguments)


def _anonymous(member):
    member.uname = member.gname = ""
    return member


def record(name):
    FOLDER.mkdir()
    os.chdir(FOLDER)
    os.environ |= {"XDG_CACHE_HOME": str(FOLDER / "cache"), "PYTHONPATH": f"{HERE.parents[1]}/src:{HERE.parents[1]}"}
    _write_inputs()
    found = {"folder": str(FOLDER), "stores": {}, "runs": {}, "loaders": {}}
    for store, flags in STORES.items():
        ledger = json.loads(_printed(f"prepare {flags} --out stores/{store} --json"))
        examples = [json.loads(line) for line in _printed(f"show stores/{store} --json").splitlines()]
        found["stores"][store] = {"ledger": ledger, "examples": examples}
    for kind, arguments in LOADERS.items():
        loader = getattr(padless, kind)(**arguments)
        steps = iter(loader)
        next(steps), next(steps)
        Path(f"{kind}.json").write_text(json.dumps(loader.state_dict()))
        found["loaders"][kind] = {"arguments": arguments, "steps": ids_of(steps)}
    for run in RUNS:
        assert len(_train(run, stop=True)) in (STOP_AFTER, STOP_AFTER + 1)  # Ranks agree to stop one pass later.
    _printed(f"train {RUNS['lora']} {COMMON} --schedule constant --out runs/finished")
    with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
        for entry in sorted(Path().iterdir()):
            archive.add(entry, filter=_anonymous)

    for run, flags in RUNS.items():
        losses, summary = _train(run, stop=False), json.loads(Path(f"runs/{run}/run.json").read_bytes())
        scores = [score["loss"] for score in summary["evaluations"]]
        found["runs"][run] = {"flags": f"{flags} {COMMON}", "losses": losses, "scores": scores}
    outputs = {line: json.loads(_printed(f"{line} --json")) for line in WITH_JSON.values()}
    outputs["run.json"] = json.loads(Path("runs/documents/run.json").read_bytes())
    outputs["metrics.jsonl"] = read_jsonl("runs/mixture/metrics.jsonl")
    found["keys"] = {source: keys_of(output) for source, output in outputs.items()}
    found["flags"] = {
        command: {leaf.flag: ".".join(leaf.path) for leaf in leaves(kind)} for command, kind in COMMANDS.items()
    }
    found["signatures"] = {each: parameters_of(each) for each in padless.__all__ if each[0] not in "U_"}
    parts = (
        f' "{part}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(item)}" for key, item in items.items())
        + "\n }"
        for part, items in found.items()
        if part != "folder"
    )
    (HERE / f"{name}.json").write_text(f'{{\n "folder": "{FOLDER}",\n' + ",\n".join(parts) + "\n}\n")
    shutil.rmtree(FOLDER)


if __name__ == "__main__":
    _stopping(sys.argv[2:]) if sys.argv[1] == "--stopping" else record(sys.argv[1])
