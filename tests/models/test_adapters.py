"""An adapter as `--model`, against what PEFT makes of the same folder."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects

from padless.cli.main import main
from padless.files import hub
from padless.reports.terminal import harmless
from tests import encoders, translators
from tests.support import (
    chat,
    documents,
    flat,
    jsonl,
    load,
    read_jsonl,
    relative,
    save_model,
    stock_loss,
    stock_tokenizer,
    stored,
)

RECORDS = documents([9, 5, 12])
MACHINE = ("--device", "cpu", "--precision", "fp32")
TWO_STEPS = ("--epochs", 2, "--step-tokens", 999, "--lr", 0.01, "--warmup-steps", 0, *MACHINE)
IDS = torch.arange(3, 23)[None]
LORA = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]}


def from_peft(base, config, rows=None):
    """PEFT's model, with random weights in its adapter, which is saved in `adapter`."""
    model = load(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    adapted = peft.get_peft_model(model, config)
    torch.manual_seed(0)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained("adapter")
    return adapted.eval()


def loss_of(model, tokenizer=None):
    return pytest.approx(stock_loss(model, list(stored(jsonl("a.jsonl", RECORDS), stock=tokenizer))).item(), rel=1e-5)


def scored(cli, model):
    return cli.json("eval", "--model", model, "--data", jsonl("a.jsonl", RECORDS), *MACHINE)["loss"]


def training(model, *flags, out="run"):
    return ["train", "--model", model, "--data", jsonl("a.jsonl", RECORDS), "--out", out, *TWO_STEPS, *flags]


def differ(one, other, ids=IDS):
    return relative(flat([one(ids).logits]), flat([other(ids).logits]))


def edit(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A LoRA run that has grown its base by a token, and changed its config."""
    folder = tmp_path_factory.mktemp("tuned")
    base = save_model(folder / "base", vocab_size=len(stock_tokenizer()), initializer_range=0.2)
    flags = ("--lora-rank", 2, "--add-tokens", "the t", "--model-config", "hidden_act=relu", *TWO_STEPS)
    words = ["train", "--model", base, "--data", jsonl(folder / "a.jsonl", RECORDS), "--out", folder / "run", *flags]
    assert main([*map(str, words), "--cache-dir", str(folder / "cache")]) == 0
    return folder


def test_a_runs_adapter_serves_every_command_as_its_merge_does(cli, tuned):
    adapter, merge = tuned / "run/adapter", load(tuned / "run/model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned / "run/model")
    assert scored(cli, adapter) == loss_of(merge, tokenizer)
    written = merge.generate(**tokenizer("red", return_tensors="pt"), max_new_tokens=5)
    said = cli("generate", "--model", adapter, "--prompt", "red", "--no-chat", "--max-new-tokens", 5)
    assert "red" + said.removesuffix("\n") == harmless(tokenizer.decode(written[0], skip_special_tokens=True))
    assert cli.json("verify", "--model", adapter)["path"] == "packed"
    cli("inspect", "--model", adapter, "--data", "a.jsonl")
    cli("export", adapter, "--out", "merged")
    assert differ(load("merged"), merge) < 1e-5


def test_a_runs_adapter_is_trained_further_with_its_rows_and_new_ones(cli, tuned):
    cli(*training(tuned / "run/adapter", "--add-tokens", "<gene>", "--lr", 0))
    size = len(stock_tokenizer())
    assert json.loads(Path("run/run.json").read_text())["lora"]["rows"] == [size, size + 1]
    ids = torch.tensor([[5, size, 7]])
    before, after = (load(folder / "run/model")(ids).logits[..., : size + 1] for folder in (tuned, Path()))
    assert torch.allclose(before, after, atol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [{"use_rslora": True, "rank_pattern": {"v_proj": 3}}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}],
    ids=["ranks", "dora", "head"],
)
def test_training_goes_on_from_pefts_adapter_and_leaves_one_for_the_same_base(cli, llama, changes):
    theirs = from_peft(llama, peft.LoraConfig(**LORA, **changes, task_type="CAUSAL_LM"))
    cli(*training("adapter"))
    first, second = (line["loss"] for line in read_jsonl("run/metrics.jsonl"))
    assert second < first == loss_of(theirs)
    ours = peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    assert ours.active_peft_config.base_model_name_or_path == str(llama)
    assert differ(ours, load("run/model")) < 1e-5 < differ(ours, theirs)
    shutil.rmtree("adapter")
    cli("export", "run/checkpoints/step-2", "--adapter", "--out", "again")
    assert differ(peft.AutoPeftModelForCausalLM.from_pretrained("again"), ours) == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "rows"),
    [
        (peft.IA3Config(), None),
        (peft.LoraConfig(**LORA), 340),
        (peft.LoraConfig(r=2, target_modules=["lm_head"]), None),
    ],
    ids=["ia3", "resized", "tied head"],
)
def test_an_adapter_that_cannot_be_trained_further_is_scored_and_merged(cli, llama, config, rows):
    theirs = from_peft(llama, config, rows)
    assert scored(cli, "adapter") == loss_of(theirs)
    assert "padless export adapter --out DIR" in cli.fails(*training("adapter"))
    cli("export", "adapter", "--out", "merged")
    assert differ(load("merged"), theirs) < 1e-5


def test_an_adapter_beside_a_config_or_beside_its_base(cli, llama, caplog):
    expected = loss_of(from_peft(llama, peft.LoraConfig(**LORA)))
    shutil.copy(llama / "config.json", "adapter")
    assert scored(cli, "adapter") == expected
    shutil.copytree(llama, "adapter", dirs_exist_ok=True)
    edit("adapter/adapter_config.json", base_model_name_or_path="/gone")
    assert scored(cli, "adapter") == expected
    assert "base (/gone) was not found, so it is put on the weights beside it" in caplog.text
    cli(*training("adapter", "--lora-rank", 2))
    assert read_jsonl("run/metrics.jsonl")[0]["loss"] == expected
    assert differ(peft.PeftModel.from_pretrained(load(llama), "run/adapter"), load("run/model")) < 1e-5


def test_an_adapter_beside_its_merge_is_applied_once(cli, tuned):
    for name in ("model", "adapter"):
        shutil.copytree(tuned / "run" / name, "both", dirs_exist_ok=True)
    assert scored(cli, "both") == loss_of(load(tuned / "run/model"), transformers.AutoTokenizer.from_pretrained("both"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("setting", "value"), [("lora_bias", True), ("layer_replication", [(0, 2), (1, 2)])])
def test_an_adapter_that_cannot_be_merged_is_refused_before_the_first_step(cli, llama, setting, value):
    from_peft(llama, peft.LoraConfig(**LORA, **{setting: value}))
    assert f"adapter: has {setting}" in cli.fails(*training("adapter"))
    assert not Path("run/metrics.jsonl").exists()
    assert f"adapter: has {setting}" in cli.fails("export", "adapter", "--out", "merged")


def test_an_adapters_bias_is_merged_where_its_base_has_one(cli):
    theirs = from_peft(save_model("biased", attention_bias=True), peft.LoraConfig(**LORA, lora_bias=True))
    cli(*training("adapter", "--lr", 0))
    assert differ(load("run/model"), theirs) < 1e-5


def test_an_adapter_on_the_hub(cli, llama, monkeypatch):
    expected = loss_of(from_peft(llama, peft.LoraConfig(**LORA)))

    def download(name, revision, allow_patterns):
        Path("snapshot").mkdir()
        for file in filter_repo_objects(
            Path("adapter").iterdir(), allow_patterns=allow_patterns, key=lambda file: file.name
        ):
            shutil.copy(file, "snapshot")
        return Path("snapshot").absolute()

    monkeypatch.setattr(hub, "snapshot_download", download)
    assert scored(cli, "someone/tuned") == expected


def test_an_encoders_and_a_translators_adapter_do_what_their_merges_do(cli, bert):
    masked = ("--task", "masked", "--next-sentence", "--data", jsonl("a.jsonl", encoders.articles([5, 6, 7])), *MACHINE)
    lora = ("--lora-rank", 2, "--steps", 2, "--lr", 0.05)
    cli("train", "--model", bert, *masked, *lora, "--out", "run")
    adapter, merge = (cli.json("eval", "--model", f"run/{name}", *masked) for name in ("adapter", "model"))
    assert adapter["loss"] == pytest.approx(merge["loss"], rel=1e-5)

    data = translators.files(translators.sentences([3, 2]))
    cli("train", "--model", translators.save_translator("model", "bart"), *data, *lora, *MACHINE, "--out", "pairs")
    adapter, merge = (
        cli("translate", "--model", f"pairs/{name}", "a.en", "--length-factor", 1) for name in ("adapter", "model")
    )
    assert adapter == merge


def test_what_is_wrong_with_an_adapter_is_named(cli, llama):
    from_peft(llama, peft.LoraConfig(**LORA))
    assert "has 2. Give that" in cli.fails(*training("adapter", "--lora-rank", 8))
    assert "Leave out --from-scratch" in cli.fails(*training("adapter", "--from-scratch"))
    trying = ("generate", "--model", "adapter", "--prompt", "a")
    edit("adapter/adapter_config.json", base_model_name_or_path=str(save_model("deeper", num_hidden_layers=3)))
    assert "does not fit its base" in cli.fails(*trying)
    edit("adapter/adapter_config.json", base_model_name_or_path="/gone/for/good")
    assert "base_model_name_or_path" in cli.fails(*trying)
    Path("adapter/adapter_model.safetensors").write_bytes(b"cut")
    assert "adapter_model.safetensors: is damaged" in cli.fails(*trying)


def test_the_user_is_told_if_pefts_loader_will_not_know_the_stop(cli, llama, caplog):
    data = jsonl("a.jsonl", [chat("ping", "pong")])
    cli("train", "--model", llama, "--data", data, "--lora-rank", 2, "--steps", 1, "--out", "run")
    assert "eos_token_id=tokenizer.eos_token_id" in caplog.text
