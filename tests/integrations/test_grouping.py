"""Groups in a `Loader`, a mixture, a `Stream` and a run."""

import json

import numpy as np
import pytest
import transformers

import padless
from tests.planning.grouped import as_record, questions, scattered, words
from tests.runs import FP32, broken_off, column, weights
from tests.support import counting, jsonl, sentence, stored


def store_of(records, name="data"):
    return stored(jsonl(f"{name}.jsonl", records), stock=transformers.AutoTokenizer.from_pretrained(counting()))


def turns(count, each=4, first=0):
    """Return records of several sequences of 10 ids, which all begin with the record's number."""
    random = np.random.default_rng(0)
    return [as_record(*([first + number, *words(random, 9)] for _ in range(each))) for number in range(count)]


def question_records(documents, each):
    """Return records that end with the number of their document."""
    sequences, owners = questions(np.random.default_rng(0), documents, each, prompt_length=40, document_length=29)
    return [as_record([*sequence, owner]) for sequence, owner in zip(sequences, owners, strict=True)]


def ids_at(place, steps):
    """Return, for each step, the id at this place of each sequence."""
    return [
        [ids[place].item() for batch in step for ids in batch.input_ids.split(batch.lengths.tolist())] for step in steps
    ]


def stream_of(records, **options):
    return padless.Stream(jsonl("data.jsonl", records), tokenizer=counting(), **options)


def test_any_number_of_ranks_has_the_same_whole_records_in_each_step():
    store = store_of(turns(40))
    alone = ids_at(0, padless.Loader(store, step_tokens=130))
    assert not scattered(alone)
    loaders = [padless.Loader(store, step_tokens=130, rank=rank, world_size=3) for rank in range(3)]
    for expected, *shares in zip(alone, *(ids_at(0, loader) for loader in loaders), strict=True):
        assert sorted(np.concatenate(shares)) == sorted(expected)


def test_the_default_step_on_small_data_holds_whole_records(caplog):
    store = store_of(turns(30))
    assert [len(step) for step in ids_at(0, padless.Loader(store))] == [4] * 30
    assert "too large" not in caplog.text
    assert len(scattered(ids_at(0, padless.Loader(store, step_tokens=30)))) == 30
    assert "too large for a step" in caplog.text


def test_one_huge_record_does_not_set_the_default_step(caplog):
    loader = padless.Loader(store_of(turns(200, each=2) + turns(1, each=300, first=200)))
    assert len(loader) >= 25
    assert scattered(ids_at(0, loader)) == {200}
    assert "too large for a step" in caplog.text


@pytest.mark.parametrize("options", [{}, {"step_tokens": 100}, {"step_examples": 10}, {"shares_of": "examples"}])
def test_a_mixture_keeps_the_records_of_a_small_source_whole(options):
    large = padless.Source(store_of(turns(300, each=1), "large"))
    small = padless.Source(store_of(turns(10, first=300), "small"))
    steps = ids_at(0, padless.Loader([large, small], **options))
    assert sorted(np.concatenate(steps)) == [*range(300), *np.arange(300, 310).repeat(4)]
    assert all(steps)
    assert not scattered(steps)


def test_many_sources_with_large_records_do_not_swell_a_step():
    sources = [padless.Source(store_of(turns(3, each=12, first=3 * n), f"source{n}")) for n in range(6)]
    sizes = [step.tokens for step in padless.Loader(sources, step_tokens=120)]
    assert sum(sizes) == 6 * 3 * 120
    assert 0 < min(sizes) <= max(sizes) <= 2 * 120


@pytest.mark.parametrize("options", [{}, {"step_tokens": 700}, {"step_examples": 9}, {"shuffle": False}])
def test_a_loader_groups_by_prefix(options):
    store = store_of(question_records(30, 4))
    assert not scattered(ids_at(-1, padless.Loader(store, group_by_prefix=True, **options)))
    assert len(scattered(ids_at(-1, padless.Loader(store, **options)))) == 30


def test_a_mixture_groups_each_source_by_prefix():
    sources = [padless.Source(store_of(question_records(30, 4))), padless.Source(store_of(turns(99, 1), "other"))]
    steps = ids_at(-1, padless.Loader(sources, group_by_prefix=True))
    assert not scattered(steps) & set(range(30))


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("by_prefix", [True, False])
def test_a_stream_keeps_groups_in_one_step_and_resumes(shuffle, by_prefix):
    records = question_records(20, 4) if by_prefix else turns(60)
    place = -1 if by_prefix else 0
    options = {"shuffle": shuffle, "group_by_prefix": by_prefix}
    options |= {"step_tokens": 700} if by_prefix else {"step_tokens": 90, "buffer_mb": 0.005}
    steps = list(stream_of(records, **options))
    expected = ids_at(place, steps)
    assert not scattered(expected)
    assert sum(map(len, expected)) == (80 if by_prefix else 240)
    resumed = stream_of(records, **options)
    resumed.load_state_dict(json.loads(json.dumps(steps[2].stream_state)))
    assert ids_at(place, resumed) == expected[3:]


def test_a_stream_cuts_a_record_that_is_larger_than_a_step_and_says_so_once(caplog):
    sizes = [step.tokens for step in stream_of(turns(5, each=20), step_tokens=50)]
    assert sum(sizes) == 1000
    assert max(sizes) < 100
    assert caplog.text.count("too large for a step") == 1


@pytest.mark.parametrize("streams", [False, True])
def test_the_interleaved_calls_of_a_log_come_by_trace(llama, streams):
    calls = []
    for turn in range(3):
        for trace in range(8):
            messages = [{"role": "user", "content": "abcdefgh"[trace]}]
            messages += [{"role": "assistant", "content": "x"}, {"role": "user", "content": "y"}] * turn
            answer = {"message": {"role": "assistant", "content": "x"}, "finish_reason": "stop"}
            calls.append({"request": {"messages": messages}, "response": {"choices": [answer]}})
    file = jsonl("log.jsonl", calls)
    if streams:
        steps = padless.Stream(file, tokenizer=llama, step_tokens=300)
    else:
        steps = padless.Loader(padless.prepare(file, tokenizer=llama, out="store"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    place = tokenizer.apply_chat_template(messages, return_dict=False).index(tokenizer.convert_tokens_to_ids("h"))
    found = ids_at(place, steps)
    assert len(found) > 2
    assert len(set(np.concatenate(found))) == 8
    assert not scattered(found)


def test_a_state_belongs_to_its_grouping():
    records = question_records(5, 2)
    store = store_of(records)
    for make in (lambda **how: padless.Loader(store, step_tokens=200, **how), lambda **how: stream_of(records, **how)):
        for grouped in (True, False):
            with pytest.raises(padless.UserError, match=f"has group_by_prefix {grouped}"):
                make(group_by_prefix=not grouped).load_state_dict(make(group_by_prefix=grouped).state_dict())


def test_grouping_by_prefix_is_refused_where_it_would_do_nothing(cli, bert):
    with pytest.raises(padless.UserError, match="rows are packed by length alone"):
        padless.Loader(store_of(turns(3)), layout="rows", group_by_prefix=True)
    file = jsonl("text.jsonl", [{"text": "the cat sat"}])
    refusal = "--group-by-prefix would do nothing: it belongs to --task causal"
    with pytest.raises(padless.UserError, match=refusal):
        padless.Loader(padless.prepare(file, tokenizer=bert, task="masked", out="store"), group_by_prefix=True)
    with pytest.raises(padless.UserError, match=refusal):
        padless.Stream(file, tokenizer=bert, task="masked", group_by_prefix=True)
    for task in ("masked", "translation"):
        assert refusal in cli.fails(
            "train", "--model", bert, "--data", file, "--task", task, "--out", "run", "--group-by-prefix"
        )


@pytest.mark.parametrize(
    "flags", [["--epochs", 1], ["--stream", "--steps", 6, "--step-tokens", 300, "--max-length", 99]]
)
def test_grouping_by_prefix_defines_a_run(cli, llama, flags):
    records = [{"text": sentence(30, number % 8) + sentence(3, 9 + number)} for number in range(24)]
    command = ["train", "--model", llama, "--data", jsonl("a.jsonl", records), *FP32, *flags, "--out"]
    printed = cli(*command, "whole", "--group-by-prefix")
    assert "--stream" in flags or "8 groups of sequences that belong together, each in one step" in printed
    broken_off(*command, "run", "--group-by-prefix", after=3)
    cli(*command, "run")
    assert column("loss") == column("loss", "whole")
    assert weights() == weights("whole/model")
    broken_off(*command, "plain", after=1)
    assert "--group-by-prefix was false and is now true" in cli.fails(*command, "plain", "--group-by-prefix")
