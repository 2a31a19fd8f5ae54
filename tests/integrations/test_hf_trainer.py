"""`attach` honours a trainer's loss and log, or refuses it by name."""

import copy
import functools
import importlib
from pathlib import Path

import datasets
import pytest
import torch
import transformers
import trl

import padless
from tests.integrations.test_wrapping import RECORDS, SETTINGS, change
from tests.support import chat, jsonl, load, relative, save_model, stored

pytestmark = pytest.mark.filterwarnings("ignore")

TWO_STEPS = SETTINGS | {"num_train_epochs": 2, "save_strategy": "no", "logging_steps": 1}


def loader(records=RECORDS, **options):
    return padless.Loader(stored(jsonl("a.jsonl", records), **options), step_tokens=999, micro_tokens=50)


def plain_trainer(folder, kind=transformers.Trainer, **settings):
    return kind(load(folder), transformers.TrainingArguments(**TWO_STEPS | settings))


def sft_trainer(folder, store=((([5, 6, 7]), [0, 1, 1]),), **settings):
    """Its own data set holds the store's examples, all in one batch."""
    rows = [
        {
            "input_ids": [int(id) for id in ids],
            "labels": [int(id) if is_target else -100 for id, is_target in zip(ids, flags, strict=True)],
        }
        for ids, flags in store
    ]
    settings = {"per_device_train_batch_size": 99, "dataset_kwargs": {"skip_prepare_dataset": True}} | settings
    arguments = trl.SFTConfig(**TWO_STEPS | settings)
    return trl.SFTTrainer(load(folder), arguments, train_dataset=datasets.Dataset.from_list(rows))


@pytest.mark.parametrize(
    ("module", "name"),
    [("trl", f"{name}Trainer") for name in ("DPO", "KTO", "Reward")]
    + [(f"trl.experimental.{name.lower()}", f"{name}Trainer") for name in ("ORPO", "CPO", "GKD")],
)
def test_a_trainer_with_another_objective_is_refused_by_name(module, name):
    trainer = object.__new__(getattr(importlib.import_module(module), name))
    with pytest.raises(padless.UserError, match=f"{name} has a `compute_loss` of its own"):
        padless.attach(trainer, None)


@pytest.mark.parametrize("method", ["compute_loss", "training_step"])
def test_a_loss_of_the_users_own_is_refused_in_a_subclass_and_on_an_instance(llama, method):
    subclassed = plain_trainer(llama, type("Mine", (transformers.Trainer,), {method: lambda *_: 0}))
    patched = plain_trainer(llama)
    setattr(patched, method, lambda *_: 0)
    disguised = functools.wraps(getattr(transformers.Trainer, method))(lambda *_: 0)
    wrapping = plain_trainer(llama, type("Mine", (transformers.Trainer,), {method: disguised}))
    for trainer in (subclassed, patched, wrapping):
        with pytest.raises(padless.UserError, match=f"has a `{method}` of its own"):
            padless.attach(trainer, None)


def test_each_setting_that_would_be_bypassed_is_refused_by_name(llama):
    steps, trainer = loader(), sft_trainer(llama)
    for holder, name, value in [
        (trainer.args, "loss_type", "dft"),
        (trainer.args, "label_smoothing_factor", 0.1),
        (trainer.args, "neftune_noise_alpha", 5.0),
        (trainer.args, "use_liger_kernel", True),
        (trainer.args, "optim", transformers.training_args.OptimizerNames.LOMO),
        (trainer.args, "optim", transformers.training_args.OptimizerNames.GALORE_ADAMW_LAYERWISE),
        (trainer.args, "auto_find_batch_size", True),
        (trainer.args, "gradient_accumulation_steps", 2),
        (trainer.args, "chat_template_path", "other.jinja"),
        (trainer.args, "completion_only_loss", False),
        (trainer, "compute_loss_func", print),
        (trainer, "model_init", print),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(padless.UserError, match=name):
            patch.setattr(holder, name, value)
            padless.attach(trainer, steps)
    trainer.args.assistant_only_loss = True
    with pytest.raises(padless.UserError, match="assistant_only_loss=True, and the store trains every token"):
        padless.attach(trainer, loader([chat("ping", "pong")], train_on="all"))

    padless.attach(trainer, steps)
    with pytest.raises(padless.UserError, match="already has a loader"):
        padless.attach(trainer, steps)
    trainer.args.loss_type = "dft"
    with pytest.raises(padless.UserError, match='loss_type="dft"'):
        trainer.train()


@pytest.mark.parametrize(
    ("kind", "config", "settings", "micro_tokens"),
    [
        ("llama", {}, {}, 50),
        ("mixtral", {"router_aux_loss_coef": 0.5}, {}, 999),
        ("mixtral", {"output_router_logits": True}, {"router_aux_loss_coef": 0.0}, 50),
    ],
)
def test_an_sft_trainer_updates_and_logs_as_it_does_on_its_own_data(kind, config, settings, micro_tokens):
    folder, store = save_model(Path("model"), kind, **config), stored(jsonl("a.jsonl", RECORDS))
    settings = settings | {"include_num_input_tokens_seen": "non_padding"}
    stock, attached = sft_trainer(folder, store, **settings), sft_trainer(folder, **settings)
    padless.attach(attached, padless.Loader(store, step_tokens=999, micro_tokens=micro_tokens))
    stock.train()
    attached.train()
    assert relative(change(folder, attached.model), change(folder, stock.model)) < 1e-5
    assert stock.state.log_history[1]["mean_token_accuracy"] > 0
    times = {"train_runtime": 0, "train_tokens_per_second": 0}
    for step in range(2):
        assert attached.state.log_history[step] | times == pytest.approx(
            stock.state.log_history[step] | times, rel=1e-5
        )


def test_the_model_of_a_trainer_is_left_a_stock_model(llama):
    trainer = plain_trainer(llama, eval_strategy="no")
    padless.attach(trainer, loader())
    trainer.train()
    ids = torch.tensor([[5, 6, 7]])
    before = trainer.model(ids).logits
    twin = copy.deepcopy(trainer.model)
    torch.nn.init.zeros_(trainer.model.model.norm.weight)
    assert torch.equal(twin(ids).logits, before)
    rows = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}]
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(torch.tensor(384.0).log().item())


def test_an_optimizer_with_modes_is_put_in_training_mode(llama):
    class ScheduleFree(torch.optim.SGD):
        def train(self):
            self.is_training = True

    trainer = plain_trainer(llama)
    optimizer = trainer.optimizer = ScheduleFree(trainer.model.parameters())
    padless.attach(trainer, loader())
    trainer.train()
    assert optimizer.is_training
