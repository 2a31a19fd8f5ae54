"""Reward models, against TRL and the stock model: trained, saved in every way, scored and asked to predict."""

import json
import logging
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import padless
from padless.cli.main import main
from tests import encoders, processes
from tests.runs import FP32, broken_off, column, weights
from tests.support import chat, flat, jsonl, relative, save_model, sentence, stock_tokenizer, tiny_config

AUTO = transformers.AutoModelForSequenceClassification
# With a learning rate of 1, the only step moves the weights by their gradient.
GRADIENT = {"optimizer": "momentum", "lr": 1, "schedule": "constant", "warmup_steps": 0, "clip_norm": 0}
ONE_STEP = GRADIENT | {"task": "reward", "steps": 1, "step_tokens": 9999, "device": "cpu", "precision": "fp32"}
SHORT = ("--task", "reward", "--steps", 3, "--step-examples", 2, "--lr", 0.01, *FP32)
PROMPTS = [sentence(length, seed) for seed, length in enumerate([40, 3, 25, 9, 1])]
ANSWERS = [(sentence(2 + seed, 10 + seed), sentence(7 - seed, 20 + seed)) for seed in range(len(PROMPTS))]
MARGINS = [0.0, 0.5, 2.0, 0.25, 1.0]
PAIRS = [
    {"chosen": chat(prompt, good)["messages"], "rejected": chat(prompt, bad)["messages"], "margin": margin}
    for prompt, (good, bad), margin in zip(PROMPTS, ANSWERS, MARGINS, strict=True)
]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A reward model whose padding token ends its turns, as SmolLM2's does."""
    folder = tmp_path_factory.mktemp("reward")
    tokenizer = stock_tokenizer(pad_token="<|im_end|>")
    torch.manual_seed(0)
    config = tiny_config(num_labels=1, pad_token_id=tokenizer.pad_token_id, initializer_range=0.2)
    AUTO.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def weights_of(folder):
    return flat(AUTO.from_pretrained(folder).parameters())


def command(model, *flags, out="run"):
    return ["train", "--model", model, "--data", jsonl("pairs.jsonl", PAIRS), "--out", out, *SHORT, *flags]


def predicted(cli, model, records, *flags):
    printed = cli("predict", "--model", model, "--data", jsonl("new.jsonl", records), *FP32, *flags)
    return [json.loads(line) for line in printed.splitlines()]


def trl_step(folder, monkeypatch):
    """Return the loss and the gradient of TRL's trainer on all the pairs as one batch."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import datasets
    import trl

    model = AUTO.from_pretrained(folder)
    settings = trl.RewardConfig("trl", bf16=False, activation_checkpointing=False, use_cpu=True, report_to=[])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    trainer = trl.RewardTrainer(
        model, settings, train_dataset=datasets.Dataset.from_list(PAIRS), processing_class=tokenizer
    )
    loss = trainer.compute_loss(model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    metrics = {name: values[0] for name, values in trainer._metrics["eval"].items()}
    return metrics | {"loss": loss.item()}, flat(weight.grad for weight in model.parameters())


@pytest.mark.filterwarnings("ignore")
def test_the_loss_and_its_gradient_are_trls_in_any_micro_batches(start, monkeypatch):
    metrics, gradient = trl_step(start, monkeypatch)
    layouts = [
        {"micro_tokens": 9999},
        {"micro_tokens": 64},
        {"share_prefixes": False, "activation_checkpointing": True},
    ]
    for number, layout in enumerate(layouts):
        out = f"run-{number}"
        padless.train(start, PAIRS, out=out, **ONE_STEP, **layout)
        assert column("loss", out) == pytest.approx([metrics["loss"]], rel=1e-5)
        assert column("reward_accuracy", out) == pytest.approx([metrics["accuracy"]])
        assert column("reward_margin", out) == pytest.approx([metrics["margin"]], rel=1e-4)
        assert relative(weights_of(start) - weights_of(f"{out}/model"), gradient) < 1e-5


def fit_in_turn(runs, _rank):
    for options in runs:
        padless.train(**options)
    sys.exit(0)


@pytest.mark.slow
def test_a_new_head_and_its_step_are_the_same_on_any_ranks(llama):
    usual = ONE_STEP | {"model": str(llama), "data": jsonl("pairs.jsonl", PAIRS), "micro_tokens": 64}
    ways = {"copies": {}, "sharded": {"shard": True}, "context": {"context_parallel": 2}}
    runs = [usual | way | {"out": name} for name, way in ways.items()]
    runs.append(usual | {"shard": True, "lora_rank": 2, "out": "sharded-lora"})
    processes.run(ranks=2, before=partial(fit_in_turn, runs))
    padless.train(**usual, out="one")
    padless.train(**usual, lora_rank=2, out="lora")
    for out, alone in [*((name, "one") for name in ways), ("sharded-lora", "lora")]:
        assert relative(weights_of(f"{out}/model"), weights_of(f"{alone}/model")) < 1e-6, out


def test_a_language_model_becomes_a_reward_model_that_a_pipeline_scores_as_predict_does(cli, llama, caplog):
    caplog.set_level(logging.INFO, "padless")
    cli(*command(llama))
    assert "has no head for this task, so it gets a new one" in caplog.text
    assert "no place for" not in caplog.text
    assert "pipeline_tag: text-classification" in Path("run/model/README.md").read_text()

    chats = [{"messages": pair[side]} for pair in PAIRS for side in ("chosen", "rejected")]
    pipeline = transformers.pipeline("text-classification", "run/model", device="cpu")
    texts = [pipeline.tokenizer.apply_chat_template(each["messages"], tokenize=False) for each in chats]
    expected = [result["score"] for result in pipeline(texts, batch_size=4)]
    assert [line["score"] for line in predicted(cli, "run/model", chats)] == pytest.approx(expected, abs=1e-5)
    of_pairs = predicted(cli, "run/model", PAIRS, "--micro-tokens", 32)
    assert [score for line in of_pairs for score in line.values()] == pytest.approx(expected, abs=1e-5)

    gaps = torch.tensor(expected[0::2]) - torch.tensor(expected[1::2])
    scores = cli.json("eval", "--model", "run/model", "--data", "pairs.jsonl", *FP32)
    assert scores["reward_margin"] == pytest.approx(gaps.mean().item(), abs=1e-5)
    assert scores["reward_accuracy"] == pytest.approx((gaps > 0).float().mean().item())
    assert cli.json("verify", "--model", "run/model", "--task", "reward", *FP32)["shares_prefixes"]

    broken_off(*command(llama, out="resumed"), after=2)
    cli(*command(llama, out="resumed"))
    cli("export", "resumed/checkpoints/step-3", "--out", "exported")
    assert weights("resumed/model") == weights() == weights("exported")


def test_an_encoder_scores_a_prompt_and_its_answer_as_a_pair_of_texts(cli, bert):
    records = [{"prompt": "red cat", "chosen": "dog runs", "rejected": "the table sleeps"}] * 2
    cli("train", "--model", bert, "--data", jsonl("a.jsonl", records), "--out", "run", *SHORT)
    model = AUTO.from_pretrained("run/model")
    inputs = transformers.AutoTokenizer.from_pretrained("run/model")("red cat", "dog runs", return_tensors="pt")
    transcript = {"text": "\n\nHuman: red cat\n\nAssistant: dog runs"}
    answers = [{"prompt": "red cat", "completion": "dog runs", "label": False}, chat("red cat", "dog runs"), transcript]
    expected = {"score": pytest.approx(model(**inputs).logits.item(), abs=1e-5)}
    assert predicted(cli, "run/model", answers) == [expected] * 3


@pytest.mark.parametrize("name", ["llama", "roberta"])
def test_lora_trains_the_new_head_and_saves_it_in_the_adapter_and_the_merge(cli, name):
    import peft

    is_encoder = name != "llama"
    base = (encoders.save_encoder if is_encoder else save_model)(Path("base"), name, max_position_embeddings=128)
    cli(*command(base, "--lora-rank", 2))
    cli(*command(base, "--lora-rank", 2, "--lr", 1e-9, out="untrained"))
    head = "classifier.out_proj.weight" if is_encoder else "score.weight"
    trained, untrained = (load_file(f"{out}/model/model.safetensors")[head] for out in ("run", "untrained"))
    assert relative(trained, untrained) > 0.01

    cli("export", "run/adapter", "--out", "of-adapter")
    cli("export", "run/checkpoints/step-3", "--out", "of-checkpoint")
    ids = torch.arange(5, 20)[None]
    expected = AUTO.from_pretrained("run/model")(ids).logits.item()
    models = [AUTO.from_pretrained(folder) for folder in ("of-adapter", "of-checkpoint")]
    models.append(peft.PeftModel.from_pretrained(AUTO.from_pretrained(base, num_labels=1), "run/adapter").eval())
    assert [model(input_ids=ids).logits.item() for model in models] == pytest.approx([expected] * 3, abs=1e-5)
    of_adapter, of_merge = (predicted(cli, folder, PAIRS[:1]) for folder in ("run/adapter", "run/model"))
    assert of_adapter[0] == pytest.approx(of_merge[0], abs=1e-5)

    cli(*command("run/adapter", "--lr", 1e-9, out="further"))
    assert AUTO.from_pretrained("further/model")(ids).logits.item() == pytest.approx(expected, abs=1e-5)


def test_a_language_models_adapter_goes_on_as_a_reward_models(cli, llama):
    padless.train(llama, [chat("ping", "pong")], out="tuned", steps=1, lora_rank=2, lr=0.1, warmup_steps=0)
    cli(*command("tuned/adapter", "--lr", 1e-9))
    bodies = [transformers.AutoModel.from_pretrained(folder) for folder in ("run/model", "tuned/model", llama)]
    ours, tuned, untuned = (flat(body.parameters()) for body in bodies)
    assert relative(ours, tuned) < 1e-6 < 1e-3 < relative(ours, untuned)
    assert json.loads(Path("run/adapter/adapter_config.json").read_text())["task_type"] == "SEQ_CLS"


def test_a_head_for_other_labels_gets_a_new_last_layer_and_is_refused_for_scoring(cli, caplog):
    caplog.set_level(logging.INFO, "padless")
    model = AUTO.from_config(encoders.tiny_encoder(num_labels=3, max_position_embeddings=128).config)
    model.save_pretrained(encoders.save_tokenizer("three"))
    cli(*command("three", "--lr", 1e-9))
    assert "has a head for other labels, so it gets a new one" in caplog.text
    trained = AUTO.from_pretrained("run/model")
    assert trained.config.id2label == {0: "reward"}
    assert relative(flat(trained.bert.parameters()), flat(model.bert.parameters())) < 1e-6
    assert "has 3 labels" in cli.fails("eval", "--model", "three", "--task", "reward", "--data", "pairs.jsonl")
    with pytest.raises(padless.UserError, match="num_labels=1"):
        padless.train(model, PAIRS, out="in-memory", tokenizer="three", **ONE_STEP)


def test_a_model_in_memory_is_trained_in_place_and_without_its_dropout():
    start = encoders.save_tokenizer("start")
    model = AUTO.from_config(encoders.tiny_encoder(num_labels=1, max_position_embeddings=128).config)
    model.save_pretrained(start)
    padless.train(model, PAIRS, tokenizer=start, out="in-memory", **ONE_STEP)
    assert model.dropout.p == 0.1
    padless.train(start, PAIRS, out="on-disk", **ONE_STEP)
    assert relative(flat(model.parameters()), weights_of("on-disk/model")) < 1e-6
    assert model.config.problem_type == "regression"


def test_a_model_with_no_head_is_neither_scored_nor_asked_to_predict(cli, llama):
    data = ("--model", llama, "--data", jsonl("pairs.jsonl", PAIRS))
    assert "has no trained head" in cli.fails("eval", *data, "--task", "reward")
    assert "has no trained head" in cli.fails("predict", *data, "--task", "reward")
    assert "is no classifier" in cli.fails("predict", *data)


def test_predict_gives_a_line_for_every_record_or_stops_at_the_first_bad_one(cli, start, capsys, monkeypatch):
    monkeypatch.setattr("padless.training.predicting.RECORDS_AT_ONCE", 2)
    good = [chat("ping", "pong"), {"text": "red cat"}]
    records = [good[0], chat("ping", ""), chat("ping", sentence(300)), {"colour": "red"}, good[1]]
    lines = predicted(cli, start, records, "--task", "reward", "--on-error", "skip")
    assert len(lines) == len(records)
    assert lines[1] == {"score": None, "dropped": "empty answer"}
    assert "--max-length is 256" in lines[2]["dropped"]
    assert lines[3]["error"].startswith("new.jsonl:4:")
    alone = [line["score"] for line in predicted(cli, start, good, "--task", "reward")]
    assert [lines[0]["score"], lines[4]["score"]] == pytest.approx(alone, abs=1e-5)
    assert main(["predict", "--task", "reward", "--model", str(start), "--data", jsonl("new.jsonl", records)]) == 2
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 3
    assert "padless: new.jsonl:4:" in printed.err
    (tied,) = predicted(cli, start, [{"prompt": "ping", "chosen": "pong", "rejected": "pong"}], "--task", "reward")
    assert list(tied.values()) == pytest.approx([alone[0]] * 2, abs=1e-5)
    assert "would do nothing" in cli.fails("predict", "--model", start, "--data", "new.jsonl", "--deduplicate")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in cli.fails("predict", "--model", start, "--data", "new.jsonl")
