import copy
import os
import runpy
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
import transformers

import padless
from padless.models.layers import checkpoint_activations
from tests.processes import run
from tests.support import (
    PACKED,
    chat,
    documents,
    flat,
    gradient,
    jsonl,
    load,
    relative,
    save_model,
    sentence,
    stock_loss,
    stored,
    tiny_model,
)  # fmt: skip

RECORDS = [*documents([30, 2, 9, 17, 1, 12]), chat(sentence(20), "red"), chat("ping", sentence(9), "cat", "dog")]
ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 100.0}
KINDS = {
    "llama": {},
    "gpt2": {},
    "bloom": {},
    "rwkv": {},
    "phi3": {"rope_parameters": ROPE, "original_max_position_embeddings": 16},
}
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("layout", ["flat", "rows"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_shares_add_up_to_the_stock_loss_and_the_model_still_works_alone(kind, layout):
    store, model = stored(jsonl("a.jsonl", RECORDS)), load(save_model("m", kind, **KINDS[kind])).eval()
    (expected := stock_loss(model, list(store))).backward()
    expected_gradient, share = gradient(model), padless.wrap(model)
    (step,) = padless.Loader(store, max_length=64, step_tokens=999, micro_tokens=128, layout=layout)
    (found := sum(map(share, step))).backward()
    assert found.item() == pytest.approx(expected.item(), rel=1e-6)
    assert relative(gradient(model), expected_gradient) < 1e-5
    assert stock_loss(model, list(store)).item() == expected.item()
    assert share.verdict.path == ("padded" if kind == "rwkv" else "packed")


@pytest.mark.parametrize("how", ["autocast", "weights"])
def test_half_precision_and_recomputed_activations(llama, how):
    store, model = stored(jsonl("a.jsonl", RECORDS)), load(llama)
    stock_loss(model, list(store)).backward()
    expected = gradient(model)
    checkpoint_activations(model.train())
    share = padless.wrap(model.bfloat16() if how == "weights" else model)
    for batch in next(iter(padless.Loader(store, step_tokens=999, micro_tokens=50))):
        with torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast"):
            loss = share(batch)
        loss.backward()
    assert 1e-4 < relative(gradient(model), expected) < 3e-2


def plain_change(folder, store, steps):
    model = load(folder)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(steps):
        stock_loss(model, list(store)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return change(folder, model)


def change(folder, model):
    return flat(model.parameters()) - flat(load(folder).parameters())


SETTINGS = {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0, "use_cpu": True}
SETTINGS |= {"output_dir": "out", "num_train_epochs": 3, "bf16": False, "disable_tqdm": True, "report_to": []}


@pytest.mark.parametrize("library", ["transformers", "trl"])
def test_a_trainers_gradients_match_also_after_its_own_resume(llama, library):
    import datasets
    import trl

    store = stored(jsonl("a.jsonl", RECORDS))
    for checkpoint in (None, "out/checkpoint-1"):
        if library == "trl":
            data, arguments = datasets.Dataset.from_list(documents([3])), trl.SFTConfig(save_steps=1, **SETTINGS)
            trainer = trl.SFTTrainer(load(llama), arguments, train_dataset=data)
        else:
            trainer = transformers.Trainer(load(llama), transformers.TrainingArguments(save_steps=1, **SETTINGS))
        padless.attach(trainer, padless.Loader(store, step_tokens=999, micro_tokens=50))
        trainer.train(checkpoint)
        assert relative(change(llama, trainer.model), plain_change(llama, store, 3)) < 1e-5


def train_under_data_parallelism(folder, store, _rank):
    trainer = transformers.Trainer(load(folder), transformers.TrainingArguments(**SETTINGS, save_strategy="no"))
    padless.attach(trainer, padless.Loader(store, step_tokens=999, micro_tokens=50))
    trainer.train()
    trainer.save_model("trainer")
    model = load(folder)
    share = torch.nn.parallel.DistributedDataParallel(padless.wrap(model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in padless.Stream("a.jsonl", tokenizer=folder, step_tokens=999, micro_tokens=50):
        for batch in step:
            share(batch).backward()
        optimizer.step()
    model.save_pretrained("loop")
    torch.distributed.barrier()
    os._exit(0)


@pytest.mark.slow
def test_a_trainer_and_a_streaming_loop_under_data_parallelism(llama):
    store = stored(jsonl("a.jsonl", RECORDS))
    run(ranks=2, before=partial(train_under_data_parallelism, llama, store.folder))
    assert relative(change(llama, load("trainer")), plain_change(llama, store, 3)) < 1e-5
    assert relative(change(llama, load("loop")), plain_change(llama, store, 1)) < 1e-5


@pytest.mark.parametrize("name", ["custom_loop.py", "trainer.py"])
def test_an_example_lowers_the_loss(llama, name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, str(llama), jsonl("a.jsonl", RECORDS)])
    runpy.run_path(str(EXAMPLES / name))
    examples = list(stored("a.jsonl"))
    assert stock_loss(load("tuned"), examples) < stock_loss(load(llama), examples)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_a_stock_call_between_forward_and_backward_changes_nothing(llama, reentrant):
    store, model = stored(jsonl("a.jsonl", RECORDS)), load(llama)
    stock_loss(model, list(store)).backward()
    expected = gradient(model)
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    with torch.autocast("cpu", torch.bfloat16):
        share = padless.wrap(model)
    ((batch,),) = islice(padless.Loader(store, step_tokens=999), 1)
    ours, stock = share(batch), stock_loss(model, list(store))
    ours.backward()
    assert relative(gradient(model), expected) < 1e-5
    stock.backward()
    assert relative(gradient(model), expected) < 1e-5


def test_a_head_that_is_changed_after_wrapping_is_trained_and_data_that_cannot_fit_is_named(llama):
    share, store = padless.wrap(model := load(llama)), stored(jsonl("a.jsonl", RECORDS))
    model.lm_head = torch.nn.Sequential(torch.nn.Linear(32, 32), model.lm_head)
    stock_loss(model, list(store)).backward()
    expected = gradient(model)
    sum(map(share, padless.Loader(store, step_tokens=999).step(0))).backward()
    assert relative(gradient(model), expected) < 1e-5
    with pytest.raises(padless.UserError, match="256 positions"):
        share(*padless.Loader(stored(jsonl("b.jsonl", documents([300])))).step(0))


def test_a_trainer_in_bf16_leaves_autocast_off_and_resumes_on_no_other_data(llama):
    def train(records, checkpoint=None):
        arguments = transformers.TrainingArguments(save_steps=1, **SETTINGS | {"bf16": True})
        padless.attach(
            trainer := transformers.Trainer(load(llama), arguments),
            padless.Loader(stored(jsonl("a.jsonl", records)), step_tokens=999),
        )
        trainer.train(checkpoint)

    train(RECORDS)
    assert not torch.is_autocast_enabled("cpu")
    with pytest.raises(padless.UserError, match="from other data"):
        train(RECORDS[1:], "out/checkpoint-1")


def test_every_packed_architecture_is_packed_when_wrapped():
    assert {kind: padless.wrap(tiny_model(kind)).verdict.reason for kind in PACKED} == dict.fromkeys(PACKED)


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_model_its_config_and_the_seed_are_as_they_were(llama, recomputes):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama).train()
    if recomputes:
        checkpoint_activations(model)
    ids, step = torch.tensor([[5, 6, 7]]), padless.Loader(stored(jsonl("a.jsonl", RECORDS))).step(0)
    logits, config, seed = model(ids).logits, copy.deepcopy(vars(model.config)), torch.get_rng_state()
    sum(map(padless.wrap(model), step)).backward()
    assert vars(model.config) == config
    assert model.training
    assert torch.equal(torch.get_rng_state(), seed)
    fresh = type(model)(copy.deepcopy(model.config))
    fresh.load_state_dict(model.state_dict())
    for other in (model, fresh, copy.deepcopy(model)):
        assert torch.equal(other(ids).logits, logits)


def test_a_failed_pass_leaves_the_config_and_another_librarys_forward_in_place(llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    theirs = model.lm_head.forward = partial(model.lm_head.forward)
    share = padless.wrap(model)
    model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sum(map(share, padless.Loader(stored(jsonl("a.jsonl", RECORDS))).step(0)))
    assert model.config._attn_implementation == "sdpa"
    assert model.lm_head.forward is theirs
