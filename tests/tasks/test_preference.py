"""The preference losses against TRL's, and their reference."""

import json
import shutil
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch

import padless
from padless.config.options import PreferenceOptions
from padless.tasks.preference.data import PreferenceData
from padless.training import precomputing
from tests import processes
from tests.runs import StopAfter, column, weights
from tests.support import chat, flat, jsonl, load, relative, save_model, sentence, stock_tokenizer

PAIRS = [
    {
        "prompt": chat(f"{sentence(12)} {sentence(3, n)}", "pong", sentence(2 + n, n))["messages"][: 1 + 2 * (n % 2)],
        "chosen": f"the {sentence(2 + n, 10 + n)}",
        "rejected": f"the {sentence(9 - n, 20 + n)}",
    }
    for n in range(6)
]
SETTINGS = {
    "dpo": {"beta": 0.3},
    "ipo": {"beta": 0.4},
    "simpo": {},
    "orpo": {"beta": 0.5},
    "kto": {"beta": 0.2, "undesirable_weight": 1.5},
}
RATE = 100.0
FP32 = {"device": "cpu", "precision": "fp32"}
# One step over all the data, which moves the weights by RATE times the gradient.
ONE_STEP = FP32 | {"task": "preference", "step_tokens": 9000, "steps": 1, "optimizer": "momentum", "lr": RATE}
ONE_STEP |= {"clip_norm": 0, "schedule": "constant", "warmup_steps": 0}
SMALL_STEPS = FP32 | {"task": "preference", "out": "run", "step_examples": 2, "lr": 1e-3, "warmup_steps": 0}


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Were it the starting model, every reward would be 0 whatever is wrong."""
    return save_model(tmp_path_factory.mktemp("reference"), initializer_range=0.25)


def options_of(loss, reference):
    has_reference = loss not in ("simpo", "orpo")
    return {"loss": loss, **SETTINGS[loss]} | ({"reference_model": str(reference)} if has_reference else {})


def gradient_of(llama, out):
    return (flat(load(llama).parameters()) - flat(load(f"{out}/model").parameters())) / RATE


def sides():
    """Each answer's prompt and its own ids, chosen and rejected in turn, by the stock tokenizer."""
    tokenizer = stock_tokenizer()
    for pair in PAIRS:
        prompt = tokenizer.apply_chat_template(pair["prompt"], add_generation_prompt=True)["input_ids"]
        for side in ("chosen", "rejected"):
            yield prompt, tokenizer.encode(pair[side] + "<|im_end|>")


def padded(sequences):
    """Return the ids, the attention mask and the answers' mask of prompts with their answers."""
    rows = [
        torch.tensor([prompt + answer, [1] * len(prompt + answer), [0] * len(prompt) + [1] * len(answer)]).T
        for prompt, answer in sequences
    ]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).unbind(2)


def partners(llama, seed=0):
    """Return the index of each answer's partner, among `sides`."""
    store = padless.prepare(PAIRS, tokenizer=llama, task="preference", out="partners")
    splitter = PreferenceData(preference=PreferenceOptions(loss="kto")).store_splitter(store, 256, seed)
    lines, later = (splitter.split(store.index(0), np.ones(len(store), bool), epoch).sequences for epoch in (0, 1))
    assert all(np.array_equal(lines.columns[name], later.columns[name]) for name in lines.columns)
    answers = list(zip(lines.examples, lines.columns["answer_start"], strict=True))
    found = zip(lines.examples + lines.columns["partner_shift"], lines.columns["partner_start"], strict=True)
    return [answers.index(partner) for partner in found]


@cache
def trls(loss, llama, reference):
    """Return TRL's loss, gradient and logged metrics on one batch of all the pairs."""
    import datasets
    import trl
    from trl.experimental import cpo, orpo

    answers = list(sides())
    common = {"output_dir": "trl", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    common |= SETTINGS[loss] | {"remove_unused_columns": False}
    data = datasets.Dataset.from_list([{"prompt": "red", "chosen": " cat", "rejected": " dog"}] * 2)
    given = {"train_dataset": data, "processing_class": stock_tokenizer(pad_token="<|endoftext|>")}
    names = ("input_ids", "attention_mask", "completion_mask")
    if loss in ("dpo", "ipo"):
        loss_type = ["sigmoid" if loss == "dpo" else loss]
        trainer = trl.DPOTrainer(load(llama), load(reference), trl.DPOConfig(loss_type=loss_type, **common), **given)
        batch = dict(zip(names, padded(answers[0::2] + answers[1::2]), strict=True))
    elif loss == "kto":
        trainer = trl.KTOTrainer(load(llama), load(reference), trl.KTOConfig(**common), **given)
        batch = dict(zip(names, padded(answers), strict=True)) | {"label": torch.tensor([True, False] * len(PAIRS))}
        mismatched = [(prompt, answers[other][1]) for (prompt, _), other in zip(answers, partners(llama), strict=True)]
        batch |= {f"KL_{name}": tensor for name, tensor in zip(names, padded(mismatched), strict=True)}
    else:
        if loss == "simpo":
            config = cpo.CPOConfig(loss_type="simpo", cpo_alpha=0, beta=2.5, simpo_gamma=1.375, **common)
            trainer = cpo.CPOTrainer(load(llama), config, **given)
        else:
            trainer = orpo.ORPOTrainer(load(llama), orpo.ORPOConfig(**common), **given)
        batch = {}
        for side, own in (("chosen", answers[0::2]), ("rejected", answers[1::2])):
            ids, mask, is_answer = padded(own)
            batch[f"{side}_input_ids"] = ids
            batch[f"{side}_attention_mask"] = mask
            batch[f"{side}_labels"] = ids.masked_fill(is_answer == 0, -100)
    value = trainer.compute_loss(trainer.model.train(), batch)
    value.backward()
    logged = (trainer._metrics if hasattr(trainer, "_metrics") else trainer._stored_metrics)["train"]
    gradient = flat(weight.grad for weight in trainer.model.parameters())
    return value.item(), gradient, {name: values[-1] for name, values in logged.items()}


@pytest.fixture
def oracle(llama, reference, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # Or each trainer reports its use.
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    return lambda loss: trls(loss, llama, reference)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("loss", SETTINGS)
def test_a_loss_and_its_gradient_are_trls_in_any_micro_batches(llama, reference, oracle, loss):
    expected, gradient, logged = oracle(loss)
    options = ONE_STEP | options_of(loss, reference)
    padless.train(llama, PAIRS, out="whole", **options)
    trained = padless.train(llama, PAIRS, out="cut", eval_data=PAIRS, micro_tokens=24, cache_dir="other", **options)
    for out in ("whole", "cut"):
        assert column("loss", out) == pytest.approx([expected], rel=2e-5)
        assert relative(gradient_of(llama, out), gradient) < 5e-5
    prompts = sum(len(prompt) for prompt, _ in sides())
    assert column("computed_tokens", "whole")[0] <= column("tokens", "whole")[0] - prompts // 2

    names = {"reward_margin": "rewards/margins"}
    if loss != "kto":
        names["reward_accuracy"] = "rewards/accuracies"
    if "reference_model" in options:  # Without one, TRL logs means over the tokens.
        names |= {"chosen_logprob": "logps/chosen", "rejected_logprob": "logps/rejected"}
    if loss == "kto":
        assert logged["kl"] > 1
        names["kl"] = "kl"
    held_out = trained.evaluations[0]
    assert held_out["loss"] == pytest.approx(expected, rel=2e-5)
    for ours, theirs in names.items():
        assert [*column(ours, "cut"), held_out[ours]] == pytest.approx([logged[theirs]] * 2, rel=1e-4, abs=1e-5)


def train_each_layout(runs, _rank):
    for options in runs:
        padless.train(**options)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_ranks_shards_and_context_parallelism_give_trls_gradient(llama, reference, oracle):
    layouts = {"dpo": {"shard": True}, "orpo": {}, "ipo": {"context_parallel": 2}, "kto": {"micro_tokens": 24}}
    common = ONE_STEP | {"model": str(llama), "data": jsonl("pairs.jsonl", PAIRS)}
    runs = [common | options_of(loss, reference) | layout | {"out": loss} for loss, layout in layouts.items()]
    runs.append(common | {"out": "itself", "loss": "kto", "shard": True, "steps": 2, "lr": 0.1})
    scoring = ["--task", "preference", "--data", "pairs.jsonl", "--reference-model", reference, "--beta", 0.3]
    scoring += ["--device", "cpu", "--precision", "fp32", "--cache-dir", "other"]
    printed = processes.run("eval", "--model", llama, *scoring, ranks=2, before=partial(train_each_layout, runs))
    for loss in layouts:
        expected, gradient, _ = oracle(loss)
        assert column("loss", loss) == pytest.approx([expected], rel=2e-5)
        assert relative(gradient_of(llama, loss), gradient) < 5e-5
    assert f"loss {oracle('dpo')[0]:.4f}" in printed
    padless.train(**runs[-1] | {"out": "alone", "shard": False})
    assert column("loss", "itself") == pytest.approx(column("loss", "alone"), rel=2e-5)
    assert column("loss", "itself")[0] == pytest.approx(0.5, abs=1e-5)


def test_ktos_partners_are_one_rotation_that_the_seed_decides(llama):
    following = partners(llama)
    visited = [0]
    while following[visited[-1]]:
        visited.append(following[visited[-1]])
    assert sorted(visited) == list(range(2 * len(PAIRS)))
    assert partners(llama, seed=1) != following


@pytest.fixture
def computed(monkeypatch):
    """The chunks that a reference runs over, of which each holds two pairs or so."""
    chunks = []
    rows_of = precomputing.Precomputer._rows_of

    def recording(self, model, chunk):
        chunks.append(chunk.name)
        return rows_of(self, model, chunk)

    monkeypatch.setattr(precomputing, "CHUNK_TOKENS", 200)
    monkeypatch.setattr(precomputing.Precomputer, "_rows_of", recording)
    return chunks


def test_the_reference_runs_once_and_its_cache_goes_by_weights_and_ids(llama, computed):
    shutil.copytree(llama, "model")
    padless.train("model", PAIRS, **SMALL_STEPS | {"epochs": 2})
    assert column("loss")[0] == pytest.approx(np.log(2), abs=1e-5)
    chunks = list(computed)
    assert len(set(chunks)) == len(chunks) > 2

    lost, damaged, *_ = Path("cache/padless/precomputed").glob("*/*.npz")
    lost.unlink()
    damaged.write_bytes(damaged.read_bytes()[:-40])
    padless.train("model", PAIRS, **SMALL_STEPS | {"epochs": 2, "out": "again"})
    assert sorted(computed[len(chunks) :]) == sorted([lost.stem, damaged.stem])
    assert weights("again/model") == weights()

    computed.clear()
    padless.train("model", PAIRS[::-1], **SMALL_STEPS | {"out": "short", "steps": 1})
    assert len(computed) == 1  # Only its own step.
    save_model("model", initializer_range=0.1)
    padless.train("model", PAIRS, **SMALL_STEPS | {"out": "changed"})
    for out in ("short", "changed"):
        assert column("loss", out)[0] == pytest.approx(np.log(2), abs=1e-5)


def test_a_mixture_under_lora_resumes_exactly_with_no_cache_and_its_adapter_is_the_next_reference(llama, computed, cli):
    answers = [{"prompt": pair["prompt"], "completion": pair["chosen"], "label": n % 2} for n, pair in enumerate(PAIRS)]
    sources = [{"name": "a", "data": jsonl("a.jsonl", PAIRS)}, {"name": "b", "data": jsonl("b.jsonl", answers)}]
    options = SMALL_STEPS | {"sources": sources, "loss": "kto", "lora_rank": 2, "step_examples": 6, "lr": 0.03}
    padless.train(model=llama, **options | {"out": "unbroken"})
    padless.train(model=llama, callbacks=[StopAfter(1)], **options)
    shutil.rmtree("cache/padless/precomputed")
    computed.clear()
    padless.train(model=llama, **options)
    assert not computed
    assert weights() == weights("unbroken/model")
    by_source = column("labels")[-1].values()
    mean = sum(each["loss"] * each["targets"] for each in by_source) / column("targets")[-1]
    assert mean == pytest.approx(column("loss")[-1])
    cli("report", "run")
    assert "Reward accuracy" in Path("report.html").read_text()

    padless.train("run/adapter", PAIRS, **SMALL_STEPS | {"out": "next"})
    assert column("loss", "next")[0] == pytest.approx(np.log(2), abs=1e-5)
    scoring = ["eval", "--task", "preference", "--model", "run/adapter", "--data", "a.jsonl", "--precision", "fp32"]
    assert abs(cli.json(*scoring, "--reference-model", llama)["reward_margin"]) > 1e-3  # Its base would not have done.
    assert "Give --reference-model" in cli.fails(*scoring)


def test_a_model_that_is_trained_in_place_is_never_taken_for_its_own_reference(llama):
    trainer = padless.Trainer(load(llama), PAIRS, tokenizer=llama, eval_data=PAIRS[:3], **SMALL_STEPS)
    last = trainer.fit().evaluations[-1]
    assert last["reward_margin"] > 0.01
    assert trainer.evaluate()["reward_margin"] == pytest.approx(last["reward_margin"], rel=1e-4)
    with pytest.raises(padless.UserError, match="Give the Trainer reference_model"):
        trainer.evaluate(PAIRS[3:])


@pytest.mark.parametrize("loss", ["simpo", "kto"])
def test_grouping_by_prefix_puts_the_pairs_of_one_prompt_into_one_step(llama, loss):
    prompts = [sentence(40, seed) for seed in range(6)]
    pairs = [{"prompt": prompt, "chosen": good, "rejected": "dog"} for good in ("red", "cat") for prompt in prompts]
    examples = 4 if loss == "kto" else 2
    padless.train(llama, pairs, loss=loss, group_by_prefix=True, **SMALL_STEPS | {"step_examples": examples})
    assert sum(column("computed_tokens")) < 0.35 * sum(column("tokens"))  # A prompt is computed once for four sides.


def test_its_defaults_are_recorded_and_dropout_is_off(cli):
    model = save_model("gpt2", "gpt2", resid_pdrop=0.5)
    command = ["train", "--task", "preference", "--model", model, "--data", jsonl("a.jsonl", PAIRS), "--out", "run"]
    printed = cli(*command, "--steps", 1, "--precision", "fp32")
    assert "dpo, --beta 0.1; the reference is the starting model" in printed
    assert column("loss") == pytest.approx([np.log(2)], abs=1e-5)
    options = json.loads(Path("run/run.json").read_text())["definition"]["options"]
    assert (options["--beta"], options["--lr"]) == (0.1, 1e-6)
    assert '--loss was "dpo" and is now "simpo"' in cli.fails(*command, "--loss", "simpo")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"simpo_gamma": 1}, "Add --loss simpo"),
        ({"loss": "orpo", "reference_model": "any"}, "has no reference"),
        ({"stream": True, "steps": 1}, "Leave out --stream"),
        ({"task": "causal", "beta": 1}, "belongs to --task preference"),
        ({"train_on": "all"}, "belongs to --task causal"),
    ],
)
def test_options_that_would_do_nothing_are_refused(llama, options, message):
    with pytest.raises(padless.UserError, match=message):
        padless.train(llama, PAIRS, **{"task": "preference", "out": "run"} | options)
