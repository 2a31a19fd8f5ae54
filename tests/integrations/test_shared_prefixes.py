"""Shared prefixes in a loop of the user's own: `Loader`, `Stream`, `wrap`, `attach` and `logprobs`."""

import copy
import gc
import os
import runpy
import sys
import weakref
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import padless
from padless.models.layers import checkpoint_activations
from tests.encoders import save_encoder, tiny_encoder
from tests.integrations.test_wrapping import SETTINGS, change, plain_change
from tests.pages import EXAMPLES
from tests.processes import run
from tests.support import gradient, jsonl, load, relative, save_model, stock_loss, stored, tiny_model
from tests.trees import prompted_chats, random_tree, tree_tokens

OPTIONS = {"step_tokens": 9999, "micro_tokens": 32, "share_prefixes": True}
LONG_ROPE = {
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4},
    "initializer_range": 0.2,
}


@pytest.fixture
def store():
    return stored(jsonl("a.jsonl", prompted_chats()))


def errors(model, steps, store, scale=1.0):
    expected = stock_loss(model, store)
    expected.backward()
    expected_gradient = gradient(model)
    share = padless.wrap(model)
    (step,) = steps
    assert any(batch.opens for batch in step)
    loss = 0.0
    for batch in step:
        part = share(batch)
        (part * scale).backward()
        loss += part.item()
    return abs(loss / expected.item() - 1), relative(gradient(model) / scale, expected_gradient)


@pytest.mark.parametrize("scale", [1.0, 1024.0])
def test_a_loader_and_a_stream_give_the_plain_gradient_under_any_loss_scale(llama, store, scale):
    for steps in (padless.Loader(store, **OPTIONS), padless.Stream("a.jsonl", tokenizer=llama, **OPTIONS)):
        assert max(errors(load(llama), steps, store, scale)) < 1e-5


def test_a_loader_shares_only_when_asked_and_its_state_fits_either_way(store):
    plain = padless.Loader(store, step_tokens=500)
    sharing = padless.Loader(store, step_tokens=500, share_prefixes=True)
    sharing.load_state_dict(plain.state_dict())
    for whole, step in zip(plain, sharing, strict=True):
        assert whole.computed_tokens == whole.tokens == step.tokens > step.computed_tokens
        assert all(batch.labels.shape == batch.input_ids.shape for batch in whole)
        assert sorted(torch.cat([b.example_ids for b in step])) == sorted(torch.cat([b.example_ids for b in whole]))
    with pytest.raises(padless.UserError, match=r"shares prefixes.* has no `labels`"):
        _ = next(iter(step)).labels


def test_what_cannot_share_is_refused(store):
    with pytest.raises(padless.UserError, match='not for layout="rows"'):
        padless.Loader(store, layout="rows", share_prefixes=True)
    with pytest.raises(padless.UserError, match="is for causal data, and this is for the task masked"):
        padless.Stream("a.jsonl", tokenizer=save_encoder("bert"), task="masked", share_prefixes=True)


def test_a_model_that_cannot_share_gets_whole_sequences_and_says_so_once(store, caplog):
    assert max(errors(tiny_model("bloom"), padless.Loader(store, **OPTIONS), store)) < 1e-5
    assert caplog.text.count("cannot share prefixes") == 1


@pytest.mark.parametrize("threshold", [50, 83])
def test_a_rope_threshold_inside_a_trunk_or_among_its_branches_holds(store, threshold):
    model = tiny_model("phi3", original_max_position_embeddings=threshold, **copy.deepcopy(LONG_ROPE))
    assert max(errors(model, padless.Loader(store, **OPTIONS), store)) < 1e-5


def test_micro_batches_out_of_order_are_refused(llama, store):
    share = padless.wrap(load(llama))
    batches = list(padless.Loader(store, **OPTIONS).step(0))
    with pytest.raises(padless.UserError, match="out of order"):
        share(batches[1])
    with pytest.raises(padless.UserError, match="call backward on each before the next"):
        sum(map(share, batches)).backward()


def test_reentrant_checkpointing_would_lose_gradients_and_is_refused(llama, store):
    model = load(llama).train()
    share = padless.wrap(model)
    for layer in model.model.layers:
        layer.gradient_checkpointing = True
        layer._gradient_checkpointing_func = partial(checkpoint, use_reentrant=True)
    with pytest.raises(padless.UserError, match="use_reentrant=False"):
        share(next(iter(padless.Loader(store, **OPTIONS).step(0))))


def test_a_step_that_is_broken_off_frees_its_trunk(llama, store):
    model = load(llama).train()
    checkpoint_activations(model)
    share = padless.wrap(model)
    batch = next(iter(padless.Loader(store, **OPTIONS).step(0)))
    share(batch)
    state = weakref.ref(batch.opens.states[share.packed])
    del batch
    gc.collect()
    assert state() is None


def test_a_trainer_takes_shared_steps(llama, store):
    trainer = transformers.Trainer(load(llama), transformers.TrainingArguments(**SETTINGS, save_strategy="no"))
    padless.attach(trainer, padless.Loader(store, **OPTIONS))
    trainer.train()
    assert relative(change(llama, trainer.model), plain_change(llama, store, 3)) < 1e-5


def train_under_data_parallelism(folder, store, rank):
    trainer = transformers.Trainer(load(folder), transformers.TrainingArguments(**SETTINGS, save_strategy="no"))
    padless.attach(trainer, padless.Loader(store, **OPTIONS))
    trainer.train()
    trainer.save_model("trainer")

    model = load(folder)
    share = DistributedDataParallel(padless.wrap(model))
    for batch in padless.Loader(store, **OPTIONS).step(0):
        share(batch).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.save_pretrained("loop")

    model = load(folder)
    examples = list(padless.Loader(store).stores[0])
    wrapped = DistributedDataParallel(model)
    values = padless.logprobs(wrapped, *zip(*examples[rank::2], strict=True))
    (-2 * torch.cat(values).sum() / sum(trained.sum() for _, trained in examples)).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.save_pretrained("logprobs")
    torch.distributed.barrier()
    os._exit(0)


@pytest.mark.slow
def test_a_trainer_a_loop_and_logprobs_under_data_parallelism(store):
    folder = save_model("start", tie_word_embeddings=False)
    run(ranks=2, before=partial(train_under_data_parallelism, folder, store.folder))
    assert relative(change(folder, load("trainer")), plain_change(folder, store, 3)) < 1e-5
    for name in ("loop", "logprobs"):
        assert relative(change(folder, load(name)), plain_change(folder, store, 1)) < 1e-5


def rollouts():
    sequences = random_tree(3, longest_suffix=20)
    for _, trained in sequences:
        trained[0] = False
    sequences[2][1][:] = False
    return [ids.tolist() for ids, _ in sequences], [trained.tolist() for _, trained in sequences]


def stock_logprobs(model, ids, trained, temperature):
    logits = model(input_ids=torch.tensor([ids])).logits[0, :-1] / temperature
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]][torch.tensor(trained[1:])]


def with_lora():
    return peft.get_peft_model(tiny_model(), peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (tiny_model, {}),
        (tiny_model, {"temperature": 0.7, "share_prefixes": False}),
        (with_lora, {}),
        (partial(tiny_model, "gemma2", _attn_implementation="eager"), {}),
        (partial(tiny_model, "bloom"), {}),
        (partial(tiny_model, "rwkv"), {}),
        (partial(tiny_model, "mamba"), {}),
        (lambda: tiny_model("phi3", original_max_position_embeddings=42, **copy.deepcopy(LONG_ROPE)), {}),
    ],
)
def test_logprobs_and_any_function_of_them_equal_the_stock_models(make, options):
    model = make()
    sequences, trained = rollouts()
    weights = torch.linspace(-1, 2, len(sequences))
    expected = [
        stock_logprobs(model, *pair, options.get("temperature", 1)) for pair in zip(sequences, trained, strict=True)
    ]
    found = padless.logprobs(model, sequences, trained, **options)
    gradients = []
    for values in (found, expected):
        sum(weight * each.square().sum() for weight, each in zip(weights, values, strict=True)).backward()
        gradients.append(gradient(model))
    torch.testing.assert_close(found, expected)
    assert relative(*gradients) < 1e-5


def test_logprobs_computes_a_prompt_once_and_takes_tensors():
    model, prompt, tokens = tiny_model(), np.arange(100), []
    sequences = [torch.tensor([*prompt, *range(answer, answer + 10)]) for answer in range(8)]
    trained = [torch.arange(110) >= 100] * 8
    padless.logprobs(model, sequences, trained)
    model.model.embed_tokens.register_forward_hook(lambda _module, ids, _output: tokens.append(ids[0].numel()))
    with torch.no_grad():
        values = padless.logprobs(model, sequences, trained)
    assert tokens == [tree_tokens(ids.tolist() for ids in sequences)] == [180]
    assert [(len(each), each.requires_grad) for each in values] == [(10, False)] * 8


@pytest.mark.parametrize(
    ("sequences", "trained", "message"),
    [
        ([[1, 2]], [], "1 sequences, and flags for 0"),
        (None, [], "must be lists"),
        ([1, 2], [0, 1], "Sequence 0: is not a list of token ids"),
        ([[1, 2], []], [[0, 1], []], "Sequence 1: is not a list of token ids"),
        ([[1, 999]], [[0, 1]], "an id outside 0 to 383"),
        ([[1, 2]], [[0, 1, 1]], "has 2 tokens. Give it as many flags"),
        ([[1, 2]], [[-100, 2]], "each true or false"),
        ([[1] * 300], [[0] * 300], "has 300 tokens, and the model 256 positions"),
    ],
)
def test_logprobs_names_bad_input(sequences, trained, message):
    with pytest.raises(padless.UserError, match=message):
        padless.logprobs(tiny_model(), sequences, trained)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (tiny_encoder, "not a causal language model"),
        (lambda: tiny_model().double(), "is in torch.float64"),
        (lambda: torch.compile(tiny_model()), "the result of `torch.compile`"),
    ],
)
def test_logprobs_refuses_a_model_that_it_cannot_call(make, message):
    with pytest.raises(padless.UserError, match=message):
        padless.logprobs(make(), [[1, 2]], [[0, 1]])


def test_logprobs_may_first_be_called_in_inference_mode():
    model = tiny_model()
    with torch.inference_mode():
        (found,) = padless.logprobs(model, [[1, 2, 3]], [[0, 1, 1]])
        torch.testing.assert_close(found, stock_logprobs(model, [1, 2, 3], [False, True, True], 1))


def test_the_grpo_example_trains(llama, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["grpo.py", str(llama), "1"])
    runpy.run_path(str(EXAMPLES / "grpo.py"))
    assert "mean reward" in capsys.readouterr().out
    assert change(llama, load("tuned")).abs().max() > 0
