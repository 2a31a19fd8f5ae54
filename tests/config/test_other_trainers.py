import dataclasses
import inspect
from pathlib import Path

import pytest
import transformers
import trl

import padless
from padless.cli.flags import COMMANDS, read_command
from padless.config.commands import TrainConfig
from padless.config.other_trainers import ADVICE, ADVICE_BY_NAME, advice_for
from padless.config.tree import leaves
from padless.errors import UserError

KEYWORDS = {leaf.keyword for leaf in leaves(TrainConfig)} | {"callbacks"}


def refusal(call, *arguments, **keywords):
    with pytest.raises(UserError) as raised:
        call(*arguments, **keywords)
    return str(raised.value)


def as_flag(name):
    return refusal(read_command, ["train", f"--{name}", "1"])


def as_keyword(name):
    return refusal(padless.Trainer, "model", **{name: 1})


def as_key(name, value="1"):
    Path("run.yaml").write_text(f"{name}: {value}")
    return refusal(read_command, ["train", "run.yaml"])


def test_every_option_of_the_installed_trainers_is_ours_or_is_answered():
    names = set()
    for arguments in (transformers.TrainingArguments, trl.SFTConfig):
        names |= {field.name for field in dataclasses.fields(arguments) if field.init}
    for trainer in (transformers.Trainer, trl.SFTTrainer):
        names |= set(inspect.signature(trainer).parameters)
    assert len(names) > 100
    for name in sorted(names - KEYWORDS):
        for ask, spelling in ((as_flag, "flag"), (as_keyword, "keyword"), (as_key, "key")):
            advice = advice_for(name, leaves(TrainConfig), spelling)
            assert advice, f"{name} has no answer"
            assert advice in ask(name)
            assert spelling == "flag" or "--" not in advice


@pytest.mark.parametrize(
    ("name", "flag", "keyword", "key"),
    [
        ("learning_rate", "Give --lr.", "Give `lr`.", "Give `lr`."),
        ("fp16", "--precision fp16", '`precision="fp16"`', "`precision: fp16`"),
        ("adam_beta2", "--betas 0.9 0.999", "`betas=[0.9, 0.999]`", "`betas: [0.9, 0.999]`"),
        ("fsdp", "give --shard.", "`shard=True`", "`shard: true`"),
        ("shuffle_dataset", "--no-shuffle", "`shuffle=False`", "`shuffle: false`"),
    ],
)
def test_an_answer_is_spelled_as_the_question_was(name, flag, keyword, key):
    assert flag in as_flag(name)
    assert flag in as_flag(name.replace("_", "-"))
    assert keyword in as_keyword(name)
    assert key in as_key(name)
    assert key in as_key(name, "{a: b}")


def test_a_command_is_not_sent_to_an_option_that_it_lacks():
    assert "--lr" not in refusal(read_command, ["eval", "--learning-rate", "1"])


def test_each_name_has_one_answer_and_some_command_has_its_options():
    assert len(ADVICE_BY_NAME) == sum(len(names.split()) for names in ADVICE)
    assert not KEYWORDS & ADVICE_BY_NAME.keys()
    for name in ADVICE_BY_NAME:
        assert any(advice_for(name, leaves(kind), "flag") for kind in COMMANDS.values()), name
