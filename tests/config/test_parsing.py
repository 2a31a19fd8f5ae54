import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from padless.cli.flags import read_command
from padless.config import defaults
from padless.config.commands import TrainConfig
from padless.config.options import ModelOptions, PlanOptions
from padless.config.parsing import as_tree
from padless.config.tree import as_keywords, leaves
from padless.errors import UserError
from padless.tasks.registry import find_data_spec

YAML = "model:\n  name: a\n  from_scratch: true\ndata: b.jsonl\nout: 007\noptimizer:\n  lr: 2e-4\n"
MULTIPLYING = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 30))


def read(text, *flags):
    Path("run.yaml").write_text(text)
    return read_command(["train", "run.yaml", *flags])[1]


def test_yaml_values_are_read_as_their_options_type():
    config = read("\ufeff" + YAML)
    assert (config.out, config.optimizer.lr, config.data.paths) == ("007", 2e-4, ("b.jsonl",))
    assert config.model == ModelOptions(name="a", from_scratch=True)


def test_flags_override_the_yaml_and_model_replaces_its_section():
    config = read(YAML, "--model", "c", "--lr", "0", "--data", "d", "e", "--data", "f")
    assert (config.model, config.optimizer.lr, config.data.paths) == (ModelOptions(name="c"), 0, ("d", "e", "f"))


@pytest.mark.parametrize(
    ("more", "flags", "message"),
    [
        ("", ["--max-lenght", "5"], "Did you mean --max-length"),
        ("", ["--max_length=5"], "Did you mean --max-length"),
        ("", ["--steps", "many"], "--steps is 'many'"),
        ("", ["--steps", "0"], "--steps is 0. Give a number of at least 1"),
        ("", ["--lr", "nan"], "--lr is nan"),
        ("", ["--schedule", "step"], "'cosine', 'linear', 'constant', 'wsd', "),
        ("", ["--out", ""], "--out is empty"),
        ("  shedule: linear\n", [], "run.yaml: optimizer.shedule is not an option. Did you mean optimizer.schedule"),
        ("", ["--learning-rate", "1"], r"Give --lr\."),
        ("", ["--lerning-rate", "1"], r"like learning_rate of other trainers. Give --lr\."),
        ("", ["--max-steps", "1"], r"Give --steps\."),
        ("", ["--batch-size", "1"], "--step-examples in sequences"),
        ("", ["--num_train_epochs", "1"], r"Give --epochs\."),
        ("", ["--colour", "1"], r"is not an option of train\. See"),
        ("", ["--tokens", "999999T"], "--tokens is .* below 1,000,000,000,000,000"),
        ("", ["--tokens", "_K"], "--tokens is '_K'"),
        ("", ["--max-length", "9" * 20], "--max-length is .* below"),
        pytest.param("seed: " + "[" * 3000, [], "run.yaml:8: .*nest", id="unclosed"),
        pytest.param("seed: " + "[" * 400 + "]" * 400, [], "run.yaml:8: it nests over 50 levels", id="deep"),
        pytest.param(MULTIPLYING, [], r"run.yaml:\d+: its aliases multiply", id="aliases"),
        ("sources: &all [*all]\n", [], "run.yaml:8: its aliases multiply"),
        ("lora:\n\trank: 8\n", [], r"run.yaml:9: found character '\\t'"),
        ("plan: 3\n", [], "plan is not an option"),
        ("epoch: 2\n", [], r"run.yaml: epoch is not an option. Did you mean epochs\?"),
        ("checkpionts: {keep_last: 1}\n", [], r"Did you mean checkpoints\?"),
        ("lora: {r: 8}\n", [], "lora.r is not an option. Give `lora_rank`"),
        ("lr: 1e-3\n", [], "run.yaml: optimizer.lr and lr are the same option"),
        ("lora_rank: few\n", [], "run.yaml: lora_rank is 'few'"),
        ("format: jsnl\n", [], "run.yaml: format is 'jsnl'"),
        ("seed: 1.5\n", [], "run.yaml: seed is '1.5'"),
        ("out: again\n", [], "run.yaml:8: out is set twice"),
        ("\tseed: 1\n", [], "run.yaml:8: "),
        ("format: 3\n", [], "Upgrade padless"),
    ],
)
def test_a_bad_option_is_named(more, flags, message):
    with pytest.raises(UserError, match=message):
        read(YAML + more, *flags)


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("lr: 1e-4", "--lr 1e-4"),
        ("lora_rank: 16", "--lora-rank 16"),
        ("early_stopping: 3", "--early-stopping 3"),
        ("shuffle: false", "--no-shuffle"),
        ("optimizer: lamb", "--optimizer lamb"),
        ("loss_scale: 8", "--loss-scale 8"),
        ("format: jsonl", "--format jsonl"),
        ("model_config: {num_hidden_layers: 2}", "--model-config num_hidden_layers=2"),
        ("eval_data: {news: [c, d]}", "--eval-data news=c news=d"),
        ("optimizer: {lr: null}\nlr: 1e-4", "--lr 1e-4"),
    ],
)
def test_a_flags_name_is_a_yaml_key(line, flags):
    start = "model: a\ndata: b\nout: c\n"
    from_file = read(start + line)
    from_flags = read(start, *flags.split())
    assert from_file == from_flags != read(start)
    assert from_file.given == from_flags.given


def test_every_option_is_read_under_its_name_as_in_its_section():
    config = read(YAML)
    names = [leaf.keyword for leaf in leaves(TrainConfig)]
    assert len(set(names)) == len(names)
    assert read(json.dumps(as_keywords(config))) == read(json.dumps(as_tree(config))) == config


def test_a_flag_for_held_out_data_replaces_the_files_other_kind():
    held_out = read(YAML + "eval:\n  fraction: 0.1\nplan:\n", "--eval-data", "c").eval
    assert (held_out.paths, held_out.fraction) == (("c",), 0)


def test_a_missing_option_is_named():
    with pytest.raises(UserError, match="--data is missing"):
        read_command(["train", "--model", "a", "--out", "b"])


@pytest.mark.parametrize(
    ("chats", "tokens", "expected"),
    [(False, 10**10, (4 * 2**20, 1)), (True, 10**10, (32768, 2)), (True, 10**6, (10_000, 2)), (False, 10**4, (900, 1))],
)
def test_the_default_step_shrinks_on_small_data_but_not_below_a_sequence(chats, tokens, expected):
    ledger = SimpleNamespace(chats=int(chats), documents=int(not chats))
    usual = find_data_spec("causal").plan_defaults([ledger])
    plan = defaults.plan(PlanOptions(), usual, tokens=tokens, longest=900)
    assert (plan.step_tokens, plan.epochs) == expected


def test_an_alias_stands_for_its_anchor():
    config = read(YAML + "plan: {steps: &n 7}\ncheckpoints: {save_every: *n}\n")
    assert (config.plan.steps, config.checkpoints.save_every) == (7, 7)


def test_a_run_that_would_never_end_is_refused(cli, llama):
    Path("a.txt").write_text("red cat")
    assert "times over" in cli.fails("inspect", "--model", llama, "--data", "a.txt", "--tokens", "999T")
