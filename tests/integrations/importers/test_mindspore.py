import json
import tarfile
import zlib
from pathlib import Path

import pytest
import torch
import transformers
import yaml

from padless.config.options import ModelOptions
from padless.models.kinds import ENCODER
from padless.models.source import open_source
from padless.models.weights import load_model
from tests.encoders import SPECIAL, articles, save_tokenizer
from tests.support import jsonl, read_jsonl

NETWORKS = {"base": (768, 256), "nezha": (1024, 96), "large": (1024, 24), "large_boost": (1024, 24)}


@pytest.fixture
def recipe(foreign):
    return foreign / "mindspore_pretrain_config.yaml"


@pytest.fixture
def imported(cli, recipe):
    def run(*flags):
        Path("recipe.yaml").write_text(text := cli("import", "mindspore", recipe, *flags))
        return yaml.safe_load(text)

    return run


@pytest.mark.parametrize(
    ("network", "optimizer"),
    [("base", "Thor"), ("nezha", "Thor"), ("nezha", "Lamb"), ("large", "Momentum"), ("large_boost", "AdamWeightDecay")],
)
def test_each_network_and_each_optimizer_trains(imported, cli, network, optimizer):
    tree = imported("--bert_network", network, "--optimizer", optimizer, "--train_steps", 2)
    assert (tree["model"]["config"]["hidden_size"], tree["plan"]["step_examples"]) == NETWORKS[network]
    small = ("num_hidden_layers=2", "hidden_size=48", "intermediate_size=16", "vocab_size=40")
    data = ("--data", jsonl("a.jsonl", articles([5, 3, 4])), "--tokenizer", save_tokenizer("words"))
    cli("train", "recipe.yaml", *data, "--model-config", *small, "--out", "run", "--device", "cpu")
    rates = {"AdamWeightDecay": 3e-5 * 2e-4, "Lamb": 3e-4 * 2e-4, "Momentum": 2e-5}
    rates["Thor"] = 1e-6 + (0.006464 - 1e-6) * (1 - 1 / 30000) ** 2
    last, config = read_jsonl("run/metrics.jsonl")[1], json.loads(Path("run/model/config.json").read_text())
    assert (last["lr"], last["loss_scale"], last["skipped"]) == (pytest.approx(rates[optimizer]), 65536, False)
    assert ("nezha" in config["model_type"], "quick" in config["hidden_act"]) == (
        network == "nezha",
        "boost" in network,
    )


def test_every_key_changes_the_result_or_is_named(imported, recipe, caplog):
    usual, notes = imported(), caplog.text
    values, _, choices = yaml.safe_load_all(recipe.read_text())
    others = {"bert_network": "large", "optimizer": "Thor", "checkpoint_url": "s3://a/b.ckpt"}
    for key, value in values.items():
        if key != "description" and not isinstance(value, dict) and key not in notes.partition("not carried over")[2]:
            other = not value if isinstance(value, bool) else abs(value) + 1 if isinstance(value, int) else "x"
            other = others.get(key) or next((choice for choice in choices.get(key, ()) if choice != value), other)
            caplog.clear()
            assert imported(f"--{key}", other) != usual or "torchrun." in caplog.text, key
    assert "Ascend" in notes


def test_the_step_the_loss_scale_and_the_urls(imported, caplog):
    tree = imported(
        *("--device_num", 8, "--accumulation_steps", 3, "--optimizer", "Thor", "--enable_lossscale", "false"),
        *(
            "--enable_modelarts",
            True,
            "--data_url",
            "obs://a/data",
            "--train_url",
            "s3://a/run/",
            "--Thor.frequency",
            7,
        ),
        *("--checkpoint_url", "s3://a/old", "--load_checkpoint_path", "/cache/checkpoint_path/b.ckpt"),
    )
    assert (tree["plan"]["step_examples"], tree["optimizer"]["refresh_every"]) == (256 * 8 * 3, 7)
    assert tree["loss_scale"] == {"initial": 1024, "fixed": True}
    assert (tree["data"]["paths"], tree["out"], tree["model"]["weights"]) == (
        "s3://a/data",
        "s3://a/run",
        "s3://a/old/b.ckpt",
    )
    imported("--train_steps", 100)
    assert "warm-up outlasts the run" in caplog.text


def test_a_later_recipe_trains_on_the_mindrecord_files_in_its_folder(cli, recipe, caplog):
    values = next(yaml.safe_load_all(recipe.read_text()))
    values |= {"dataset_format": "mindrecord", "num_samples": "None", "bucket_list": [64, 128]}
    values |= {"train_with_eval": "true", "eval_data_dir": "shards", "eval_samples": 9, "eval_ckpt": ""}
    values["Lamb"] |= {"beta1": 0.8, "beta2": 0.97}
    Path("later.yaml").write_text(yaml.safe_dump(values))
    with tarfile.open(Path(__file__).parents[2] / "data/readers/mindrecord/files.tar.xz") as archive:
        archive.extractall(filter="data")
    Path("shards/old.tfrecord").write_text("MindSpore passes over this file.")
    command = "python run_pretrain.py --data_dir=shards --config_path=later.yaml --epoch_size=1"
    Path("run.yaml").write_text(cli("import", "mindspore", *command.split()))
    tree = yaml.safe_load(Path("run.yaml").read_text())
    assert (tree["optimizer"]["betas"], tree["eval"]["paths"]) == ([0.8, 0.97], "shards/*mindrecord*")
    assert "bucket_list: nothing is padded" in caplog.text
    assert "nothing that matches" not in caplog.text
    Path("vocab.txt").write_text("\n".join([*SPECIAL, *map(str, range(40000))]))
    small = ("num_hidden_layers=1", "hidden_size=12", "intermediate_size=8", "vocab_size=40005")
    cli("train", "run.yaml", "--tokenizer", "vocab.txt", "--model-config", *small, "--out", "run")
    written = json.loads(Path("values.json").read_text())["shards"]
    assert read_jsonl("run/metrics.jsonl")[0]["tokens"] == sum(sum(record["input_mask"]) for record in written)


def test_flags_replace_the_recipes_optimizer_and_schedule(imported, cli, bert):
    imported()
    flags = ("--optimizer", "momentum", "--schedule", "constant", "--step-tokens", 99, "--max-length", 32, "--steps", 1)
    printed = cli(
        "train", "recipe.yaml", "--model", bert, "--data", jsonl("a.jsonl", articles([5, 3])), "--out", "run", *flags
    )
    assert "momentum, learning rate 0.0003" in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--device_target", "TPU"), "device_target is 'TPU'. Give one of Ascend, GPU."),
        (("--do_shuffle", "yes"), "Give one of true, false."),
        (("--bert_network", "huge"), "Give one of base, nezha, large, large_boost."),
        (("--optimizer", "Sgd"), "Give one of AdamWeightDecay, Lamb, Momentum, Thor."),
        (("--epoch_size", "many"), "invalid int value: 'many'"),
        (("--accumulation_steps", 0), "at least 1"),
        (("--epochs", 2), "unrecognized arguments: --epochs"),
    ],
)
def test_a_value_outside_the_choices(cli, recipe, flags, message):
    assert message in cli.fails("import", "mindspore", recipe, *flags)


@pytest.fixture
def tiny(foreign):
    def about(name):
        recorded = json.loads((foreign / "mindspore_bert_tiny.json").read_text())["models"][name]
        sizes = [f"{k}={v}" for k, v in recorded["config"].items() if "size" in k or k.startswith(("num_", "max_"))]
        return recorded, {"bert": "bert-base"}.get(name, name), sizes, foreign / recorded["checkpoint"]

    vocabulary = {token: n for n, token in enumerate([*SPECIAL, *map(str, range(95))])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("numbers")
    return about


@pytest.mark.parametrize("name", ["bert", "nezha"])
def test_a_checkpoint_gives_mindspores_outputs(tiny, cli, name):
    recorded, preset, sizes, file = tiny(name)
    batch = {key: torch.tensor(values) for key, values in recorded["batch"].items()}
    options = ModelOptions(name=preset, config=tuple(sizes), weights=str(file))
    model = load_model(open_source(options, [ENCODER]), torch.device("cpu"))
    inputs = (batch["input_ids"], batch["input_mask"], batch["segment_ids"])
    tokens = model(*inputs).logits.log_softmax(-1)[[[0], [1]], batch["masked_lm_positions"], batch["masked_lm_ids"]]
    pairs = model.cls.seq_relationship(model.bert(*inputs).pooler_output).log_softmax(-1)
    torch.testing.assert_close(tokens, torch.tensor(recorded["masked_lm_label_log_probs"]), atol=1e-4, rtol=0)
    torch.testing.assert_close(pairs, torch.tensor(recorded["next_sentence_log_probs"]), atol=1e-4, rtol=0)

    records = [{key: values[row] for key, values in recorded["batch"].items()} for row in (0, 1)]
    flags = ("--task", "masked", "--next-sentence", "--tokenizer", "numbers", "--data", jsonl("a.jsonl", records))
    flags += ("--steps", 1, "--step-examples", 2, "--dropout", 0, "--precision", "fp32", "--out", "run")
    cli("train", "--model", preset, "--model-config", *sizes, "--weights", file, *flags)
    assert read_jsonl("run/metrics.jsonl")[0]["loss"] == pytest.approx(recorded["total_loss"], abs=1e-4)


def test_a_checkpoint_of_another_shape_or_a_damaged_one(tiny, cli):
    _, preset, sizes, file = tiny("bert")
    content = file.read_bytes()
    content = content[:-17] if content[-17:-10] == b"crc_num" else content
    Path("cut.ckpt").write_bytes(content[:5000])
    Path("changed.ckpt").write_bytes(content + b"crc_num" + (zlib.crc32(content) + 1).to_bytes(10))
    Path("whole.ckpt").write_bytes(content + b"crc_num" + zlib.crc32(content).to_bytes(10))
    command = ("verify", "--task", "masked", "--model", preset, "--weights", "whole.ckpt", "--model-config", *sizes)
    assert "packed" in cli(*command)
    for flags, message in [
        (("intermediate_size=8",), "has shape [32], and its config asks for [8]"),
        (("num_hidden_layers=1",), "has no place for its bert.encoder.layer.1"),
        (("num_hidden_layers=3",), "lack bert.encoder.layer.2"),
        (("--model", "nezha"), "relative.weight"),
        (("--weights", tiny("nezha")[3]), "position_embeddings"),
        (("--weights", "cut.ckpt"), "is cut off"),
        (("--weights", "changed.ckpt"), "does not match its checksum"),
        (("--weights", "none.ckpt"), "none.ckpt: No such file"),
    ]:
        assert message in cli.fails(*command, *flags)
