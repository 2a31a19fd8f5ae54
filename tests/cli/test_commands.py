import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from padless.files.folders import open_folder
from padless.files.lease import leased
from tests.runs import FP32, copy_here, shared_folder, succeed
from tests.support import (
    chat,
    documents,
    jsonl,
    load,
    read_jsonl,
    save_model,
    sentence,
    stock_loss,
    stock_tokenizer,
    tiny_config,
)


@pytest.fixture
def command(llama):
    return ["train", "--model", llama, "--data", jsonl("a.jsonl", documents([5, 9, 30])), "--out", "run", *FP32]


@pytest.fixture(scope="module")
def made(llama, tmp_path_factory):
    with shared_folder(tmp_path_factory) as folder:
        succeed("train", "--model", llama, "--data", jsonl("a.jsonl", documents([5, 9, 30])), "--out", "run", *FP32)
    return folder


@pytest.fixture
def finished(made):
    """The run of `command`."""
    copy_here(made)


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"]])
def test_help_does_not_import_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "padless", *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "usage: padless" in done.stdout) == (0, True)
    assert imported & {"torch", "transformers", "padless"} == {"padless"}


def test_the_ledger_and_the_defaults_come_before_the_first_step(cli, command):
    before, _, after = cli(*command, "--max-length", 16).partition("step 1/")
    for expected in (
        "3 read = 3 kept",
        "47 tokens stored + 1 added = 48 planned",
        "end with <|endoftext|>",
        "rate 2e-05",
    ):
        assert expected in before
    assert "tokens/s" in after
    assert read_jsonl("run/metrics.jsonl")[0].keys() >= {
        "step",
        "loss",
        "tokens",
        "targets",
        "lr",
        "grad_norm",
        "seconds",
    }


def test_the_saved_config_repeats_the_run(cli, command):
    cli(*command, "--from-scratch", "--seed", 3)
    cli("train", "run/run.yaml", "--out", "again")
    assert Path("again/model/model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()


def test_a_store_trains_as_its_files_do(cli, finished, llama):
    cli("prepare", "--data", "a.jsonl", "--tokenizer", llama, "--out", "store")
    cli("train", "--model", llama, "--data", "store", "--out", "again", *FP32)
    assert Path("again/model/model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()


def test_a_finished_run_is_never_overwritten(cli, command, finished):
    before = contents("run")
    assert "already finished" in cli(*command, "--micro-tokens", 7)
    assert "--lr was 2e-05 and is now 0.1" in cli.fails(*command, "--lr", 0.1)
    jsonl("a.jsonl", documents([5, 30, 9]))
    assert "its data has changed" in cli.fails(*command)
    assert contents("run") == before


def test_a_changed_starting_model_or_store_is_another_run(cli):
    prepare = ["prepare", "--data", jsonl("a.jsonl", documents([5])), "--tokenizer", save_model("m"), "--out", "store"]
    command = ["train", "--model", "m", "--data", "store", "--out", "run"]
    cli(*prepare)
    cli(*command)
    cli(*prepare, "--document-end", "<|im_end|>")
    assert "its data has changed" in cli.fails(*command)
    Path("m/model.safetensors").write_bytes(Path("run/model/model.safetensors").read_bytes())
    assert "its starting model has changed" in cli.fails(*command)


def test_a_run_that_saved_nothing_gives_way_to_the_mended_one(cli, command):
    cli.fails(*command, "--lr", 1e6, "--steps", 1, "--save-dtype", "fp16", "--keep-last", 0)
    cli(*command)
    assert Path("run/model").exists()


def test_weights_too_large_for_the_saved_precision_can_be_saved_in_another(cli, command):
    assert "not finite in fp16" in cli.fails(*command, "--lr", 1e6, "--steps", 1, "--save-dtype", "fp16")
    assert "from the checkpoint of step 1" in cli(*command, "--save-dtype", "fp32")


def test_a_run_inside_its_datas_folder_is_not_data(cli, llama):
    jsonl("a.jsonl", documents([5]))
    cli(*(command := ["train", "--model", llama, "--data", ".", "--out", "run"]))
    assert "already finished" in cli(*command)


def test_settings_that_concern_inference_do_not_disturb_training(cli, command):
    settings = {"output_attentions": True, "return_dict": False, "attn_implementation": "eager"}
    assert "packed: equal" in cli(*command, *edited(**settings))
    assert json.loads(Path("run/model/config.json").read_text()).items() >= settings.items()


def test_unused_weights_and_a_foreign_tokenizer_are_pointed_out(cli, command, caplog):
    stock_tokenizer(["<|im_end|>", "<|im_start|>"]).save_pretrained("other")
    cli(*command, *edited(num_hidden_layers=1), "--tokenizer", "other")
    assert "gives other ids to, 2 of" in caplog.text
    assert "has no place for 9 of its weights" in caplog.text


def test_an_out_that_holds_something_else_is_left_alone(cli, command):
    Path("run").mkdir()
    Path("run/thesis.txt").write_text("mine")
    assert "run: already holds something" in cli.fails(*command)
    assert contents("run") == {Path("run/thesis.txt"): b"mine"}


def test_two_runs_cannot_share_an_out(cli, command):
    with leased(open_folder("run", Path())):
        assert "another padless is writing here" in cli.fails(*command)


def save_encoder(folder):
    config = tiny_config("bert", pad_token_id=0)
    transformers.BertForMaskedLM(config).save_pretrained(save_model(folder))
    return folder


def save_only_config(folder, config):
    config.save_pretrained(folder)
    stock_tokenizer().save_pretrained(folder)
    return folder


def save_classifier(folder):
    config = tiny_config(tie_word_embeddings=False)
    transformers.LlamaForSequenceClassification(config).save_pretrained(save_model(folder))
    return folder


def edited(**changes):
    config = save_model("m") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return ["--model", "m"]


BAD = {
    "lack model.layers.2.": lambda: edited(num_hidden_layers=3),
    "has shape [384, 32], and its config asks for [400, 32]": lambda: edited(vocab_size=400),
    "does not run (KeyError: 'swiglu')": lambda: [*edited(hidden_act="swiglu"), "--from-scratch"],
    "does not run (RuntimeError": lambda: [*edited(num_key_value_heads=3), "--from-scratch"],
    "The chat template, line 1": lambda: Path("t").write_text("{% if %}") and ["--chat-template", "t"],
    "a.jsonl: the tokenizer does not load": lambda: ["--tokenizer", "a.jsonl"],
    "a.jsonl: no such file": lambda: ["--data", "nowhere/a.jsonl"],
    "Did you mean a.jsonl": lambda: ["--data", "a.jsnol"],
    "nothing to score": lambda: ["--eval-every", 2],
    "named twice": lambda: ["--data", "./a.jsonl"],
    "tokens see the tokens after them": lambda: ["--model", save_encoder("m")],
    "not a causal language model (it is a t5": lambda: ["--model", save_only_config("m", transformers.T5Config())],
    "lack lm_head.weight": lambda: ["--model", save_classifier("m")],
    "pass --from-scratch": lambda: ["--model", save_only_config("m", tiny_config())],
    "holds no config.json": lambda: ["--model", "."],
    "has 100 rows": lambda: ["--model", save_model("m", vocab_size=100)],
    "the model has 256 positions": lambda: ["--max-length", 257],
    "longest sequence has 31 tokens": lambda: ["--step-tokens", 30],
    "holds out every example": lambda: ["--eval-fraction", 0.9],
    "cannot be packed": lambda: ["--model", save_model("m", "rwkv"), "--require-packed"],
    "missing.jinja: No such file": lambda: ["--chat-template", "missing.jinja"],
    "a.jsonl: is empty": lambda: jsonl("a.jsonl", []) and [],
    "a.jsonl:1: no assistant turn. No record has a target": lambda: jsonl("a.jsonl", [chat("ping")]) and [],
    "a.jsonl:1: no target is left": lambda: jsonl("a.jsonl", [chat(sentence(10), "red")]) and ["--max-length", 8],
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_exits_with_one_paragraph_and_writes_nothing(cli, command, message):
    printed = cli.fails(*command, *BAD[message]())
    assert message in printed
    assert (printed.count("\n"), Path("run").exists()) == (1, False)


def test_chats_that_do_not_fit_are_counted_and_shown(cli, command):
    jsonl("a.jsonl", [chat("ping", "pong"), chat(sentence(60), "red"), chat("ping", "pong", sentence(60), "red")])
    lines = cli(*command, "--max-length", 40).splitlines()
    assert any("1 chat dropped" in line and line.endswith("a.jsonl:2") for line in lines)
    assert any("1 chat cut" in line and line.endswith("a.jsonl:3") for line in lines)
    assert (
        sum(line["targets"] for line in read_jsonl("run/metrics.jsonl")) == 2 * 4
    )  # Two epochs of two `pong`s with stops.


def test_a_model_that_fails_the_probe_says_so_and_trains(cli, command):
    assert "cannot be packed" in cli(*command, "--model", save_model("m", "rwkv"))
    assert cli.json("verify", "--model", "run/model")["path"] == "padded"


def test_verify_needs_only_a_config(cli):
    tiny_config("gemma2").save_pretrained("m")
    verdict = cli.json("verify", "--model", "m/config.json", "--from-scratch")
    assert (verdict["path"], verdict["loss_error"] < 1e-4, verdict["gradient_error"] < 1e-4) == ("packed", True, True)


def test_eval_gives_the_stock_loss(cli, llama):
    records, stock = documents([5, 9, 30]), stock_tokenizer()
    sequences = [(ids := [*stock(record["text"]).input_ids, 0], [1] * len(ids)) for record in records]
    score = cli.json("eval", "--model", llama, "--data", jsonl("a.jsonl", records), *FP32)
    assert (score["loss"], score["targets"]) == (pytest.approx(stock_loss(load(llama), sequences).item(), rel=1e-6), 44)


def test_generate_answers_as_trained(cli, command, monkeypatch):
    jsonl("a.jsonl", [chat("ping", "pong"), chat("red", "green cat"), {"text": "the dog sleeps"}])
    cli(*command, "--steps", 80, "--step-tokens", 99, "--lr", 0.01)
    assert cli("generate", "--model", "run/model", "--prompt", "the dog", "--no-chat") == " sleeps\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("ping\nred\n"))
    assert cli("generate", "--model", "run/model") == "pong\ngreen cat\n"


@pytest.mark.parametrize(("begin", "limit"), [(128000, 32), (100, 8192)])
def test_llama_3s_tokens_at_their_own_ids_and_at_a_limit_of_8192(cli, begin, limit):
    import tokenizers

    end, turn = begin + 1, begin + 9
    special = {"<|begin_of_text|>": begin, "<|end_of_text|>": end, "<|eot_id|>": turn}
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(n): n for n in range(100)} | special, unk_token="0")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<|begin_of_text|> $A", None, [("<|begin_of_text|>", begin)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>"
    )
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    save_model(
        "m",
        tokenizer=tokenizer,
        vocab_size=begin + 256,
        max_position_embeddings=limit,
        eos_token_id=turn,
        initializer_range=0.5,
        **sizes,
    )
    long, short = [n * n % 97 for n in range(limit + 20)], [7, 8, 9]
    data = jsonl("a.jsonl", [{"text": " ".join(map(str, ids))} for ids in (long, short)])
    printed = cli(
        "train", "--model", "m", "--data", data, "--out", "run", "--step-tokens", 9000, "--micro-tokens", 9000, *FP32
    )

    model, total = transformers.AutoModelForCausalLM.from_pretrained("m"), 0
    with torch.no_grad():
        for ids, skipped in ((long[: limit - 1], 0), ([*long[limit - 2 :], end], 1), ([*short, end], 0)):
            ids = torch.tensor([begin, *ids])
            hidden = model.model(ids[None]).last_hidden_state[0, skipped:-1]
            for rows, targets in zip(hidden.split(64), ids[skipped + 1 :].split(64), strict=True):
                total += torch.nn.functional.cross_entropy(model.lm_head(rows), targets, reduction="sum").item()
    (line,) = read_jsonl("run/metrics.jsonl")
    assert (line["targets"], line["loss"]) == (limit + 25, pytest.approx(total / (limit + 25), rel=1e-6))
    assert "begin with <|begin_of_text|> and end with <|end_of_text|>" in printed
    assert json.loads(Path("run/model/generation_config.json").read_text())["eos_token_id"] == [end, turn]


def test_a_base_model_learns_chats_in_the_plain_format_and_is_saved_with_it(cli, command):
    jsonl("a.jsonl", [chat("ping", "pong"), {"question": "red", "answer": "green cat"}])
    base = save_model("m", tokenizer=stock_tokenizer(template=None))
    assert "chats in the plain format" in cli(
        *command, "--model", base, "--steps", 80, "--step-tokens", 99, "--lr", 0.01
    )
    saved = transformers.AutoTokenizer.from_pretrained("run/model")
    rendered = saved.apply_chat_template(chat("ping", "pong")["messages"], tokenize=False)
    assert rendered == "User:\nping\n\nAssistant:\npong<|endoftext|>\n\n"
    assert cli("generate", "--model", "run/model", "--prompt", "red") == "green cat\n"


@pytest.mark.parametrize(("flags", "expected"), [(["--eval-data", "b.csv"], 3), (["--eval-fraction", 0.5], 0)])
def test_held_out_examples_that_are_also_trained_are_counted(cli, command, flags, expected):
    trained = [record["text"] for record in documents([5, 9, 30])]
    Path("b.csv").write_text("\n".join(["text", trained[0], "cat", trained[2], trained[0], trained[1] + " cat"]))
    assert f"{expected} of these examples also occur in the training data" in cli(*command, *flags)
    assert json.loads(Path("run/run.json").read_text())["held_out"]["held-out"]["also_in_training"] == expected


def test_a_run_does_not_depend_on_how_its_records_are_spread_over_files(cli, command, llama, monkeypatch):
    monkeypatch.setattr("padless.data.store.store.BLOCK_EXAMPLES", 7)
    records, flags = documents(range(3, 33)), ["--eval-fraction", 0.2, "--step-tokens", 150]
    jsonl("a.jsonl", records)
    cli(*command, *flags)
    monkeypatch.setattr("padless.data.preparing.groups.SHARD_BYTES", 1)
    files = [jsonl(f"{start}.jsonl", records[start : start + 4] + records[:1]) for start in range(0, 30, 4)]
    cli("train", "--model", llama, "--data", *files, "--deduplicate", "--out", "again", *flags, *FP32)
    assert Path("again/model/model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()


def test_touching_the_data_leaves_a_run_the_same_run(cli, command, finished):
    Path("a.jsonl").touch()
    assert "already finished" in cli(*command)
