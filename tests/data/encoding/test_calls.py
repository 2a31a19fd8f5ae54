"""A logged call trains its response alone, after the prompt that its request is served with."""

import json
from itertools import pairwise

import pandas
import pytest

import padless
from padless.data.encoding.encoder import UNFINISHED
from padless.data.encoding.shapes import Dropped
from padless.errors import RecordError
from padless.planning.account import select
from padless.tasks.registry import find_data_spec
from tests.chats import TOOLS, assistant, needs_trl, real, stock_ids, turns_of, user
from tests.logs import choice, completion, logged, tool_trace, trace
from tests.support import chat, encode, examples, jsonl, read_jsonl, stock_tokenizer, stored, trained_texts

STOCK = stock_tokenizer()
MESSAGES = [user("cat"), assistant("red"), user("dog"), assistant("blue")]
CALL = logged(MESSAGES)
REQUEST = CALL["request"]
RESPONSE = CALL["response"]


def example_of(record, stock=STOCK, **options):
    return encode(stock, record, **options)[0]


def answered(*choices):
    return CALL | {"response": completion(*choices)}


def asked(**request):
    return CALL | {"request": REQUEST | request}


def served_prompt(stock, call):
    """A server decodes the arguments of tool calls, and gives a template no null content."""
    messages = json.loads(json.dumps(call["request"]["messages"]))
    for message in messages:
        message["content"] = message["content"] or ""
        for tool_call in message.get("tool_calls", ()):
            tool_call["function"]["arguments"] = json.loads(tool_call["function"]["arguments"])
    return stock_ids(stock, messages, tools=TOOLS, add_generation_prompt=True)


def continues(earlier, later):
    return later.ids[: len(earlier.ids)].tolist() == earlier.ids.tolist()


@pytest.mark.parametrize(
    "record",
    [
        CALL,
        {"Request": json.dumps(REQUEST), "Response": json.dumps(RESPONSE, indent=2), "error": ""},
        {"request": {"method": "POST", "body": REQUEST}, "response": {"status_code": 200, "body": RESPONSE}},
        {"request": {"body": json.dumps(REQUEST)}, "response": {"status": "200", "body": json.dumps(RESPONSE)}},
        {"custom_id": "a", "body": REQUEST, "response": {"status_code": 200, "body": RESPONSE}, "error": None},
        CALL | {"status": "success", "text": None, "messages": None},
        answered({"message": {"content": "blue"}}),
        answered(choice(assistant(None, refusal="blue"))),
        asked(messages=[user([{"type": "text", "text": "cat"}], weight=1), assistant("red", weight=1), user("dog")]),
    ],
)
def test_only_the_response_is_trained_however_the_call_is_written(record):
    example = example_of(record)
    assert example.ids.tolist() == stock_ids(STOCK, MESSAGES)
    assert trained_texts(STOCK, example) == ["blue<|im_end|>"]
    assert example.trace == example_of(logged(MESSAGES[:2])).trace != 0


def test_calls_in_a_table_or_from_python_are_the_same(llama):
    calls = trace("dog", calls=2)
    expected = examples(stored(jsonl("a.jsonl", calls)))
    frame = pandas.DataFrame(calls)
    frame.to_parquet("a.parquet")
    frame.map(json.dumps).to_csv("a.csv")
    frame.to_json("a.json")
    assert [examples(stored(name)) for name in ("a.parquet", "a.csv", "a.json")] == [expected] * 3
    assert examples(padless.prepare(calls, tokenizer=llama, out="store")) == expected


@needs_trl
@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
def test_under_an_ordinary_template_each_call_is_a_prefix_of_the_next(name):
    stock = real(name)
    calls = tool_trace()
    encoded = [example_of(call, stock) for call in calls]
    assert all(continues(earlier, later) for earlier, later in pairwise(encoded))
    for call, example in zip(calls, encoded, strict=True):
        ((context, _),) = turns_of(example)
        assert context == served_prompt(stock, call)
    assert '{"n": 2}' in trained_texts(stock, encoded[1])[0]


@needs_trl
def test_a_template_that_strips_earlier_reasoning_forks_the_trace_at_each_new_question():
    stock = real("qwen3")
    calls = tool_trace(reasoning="pong")
    encoded = [example_of(call, stock) for call in calls]
    assert [continues(earlier, later) for earlier, later in pairwise(encoded)] == [True, True, False]
    assert len({example.trace for example in encoded}) == 1
    for call, example in zip(calls, encoded, strict=True):
        ((context, targets),) = turns_of(example)
        assert context == served_prompt(stock, call)
        assert stock.decode(targets).startswith("<think>\npong\n</think>")


@needs_trl
def test_a_requests_arguments_reach_a_template_that_reads_them():
    stock = real("qwen3")
    expected = stock_ids(stock, MESSAGES[:3], add_generation_prompt=True, enable_thinking=False)
    arguments = {"enable_thinking": False}
    for request in (arguments, {"extra_body": {"chat_template_kwargs": arguments}}):
        example, encoder = encode(stock, asked(**request, reasoning_effort="low"))
        assert turns_of(example)[0][0] == expected
        assert {"request.model", "request.reasoning_effort"} <= encoder.shapes.unused.keys()


def test_a_developer_message_is_the_system_prompt_of_a_template_that_knows_none():
    system = {"role": "system", "content": "ping"}
    example = example_of(logged([system | {"role": "developer"}, *MESSAGES]))
    assert example.ids.tolist() == stock_ids(STOCK, [system, *MESSAGES])


def test_each_finished_choice_is_a_sequence_of_its_own():
    choices = [
        choice(assistant("gre"), "length"),
        choice(assistant("blue")),
        choice(assistant("")),
        choice(MESSAGES[1]),
    ]
    example, encoder = encode(STOCK, answered(*choices))
    prompt = stock_ids(STOCK, MESSAGES[:3], add_generation_prompt=True)
    assert [context for context, _ in turns_of(example)] == [prompt, prompt]
    assert trained_texts(STOCK, example) == ["blue<|im_end|>", "red<|im_end|>"]
    assert encoder.notes[UNFINISHED] == 2


CUT_CALL = assistant(None, tool_calls=[{"function": {"name": "look", "arguments": '{"n'}}])


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (answered(choice(assistant("blu"), "length")), "finish_reason length"),
        (answered(choice(CUT_CALL, "length")), "finish_reason length"),
        (answered({"finish_reason": "content_filter"}), "finish_reason content_filter"),
        (answered(choice(assistant("blu"), "abort")), "finish_reason abort"),
        (answered(choice(assistant(None))), "empty answer"),
        (answered(), "no response"),
        (CALL | {"response": None}, "no response"),
        ({"request": REQUEST, "error": "timeout"}, "failed call"),
        (CALL | {"response": {"error": {"message": "Rate limit", "type": "tokens"}}}, "failed call"),
        (CALL | {"response": {"object": "error", "message": "Too long", "code": 400}}, "failed call"),
        (CALL | {"response": {"status_code": 502, "body": "<html>"}}, "failed call"),
        (CALL | {"response": "Bad gateway", "status": 502}, "failed call"),
    ],
)
def test_a_call_that_did_not_end_properly_is_dropped(record, reason):
    assert example_of(record) == Dropped(reason)


CHUNK = {"object": "chat.completion.chunk", "choices": [{"delta": {"content": "b"}, "finish_reason": None}]}


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"request": {"input": "cat"}, "response": {"output": [], "status": "completed"}}, "Responses API"),
        ({"request": {"prompt": "cat"}, "response": {"choices": [{"text": "red"}]}}, "legacy Completions"),
        ({"request": {"input": "cat"}, "response": {"data": [{"embedding": [0.5]}]}}, 'no "messages"'),
        (CALL | {"response": {"content": [{"type": "text", "text": "red"}], "stop_reason": "end_turn"}}, "Anthropic"),
        (CALL | {"response": f"data: {json.dumps(CHUNK)}\n\n"}, "stream of chunks"),
        (CALL | {"response": [CHUNK]}, "stream of chunks"),
        (CALL | {"response": CHUNK}, "stream of chunks"),
        (CALL | {"response": "blue"}, "--prompt-field request.messages --answer-field response"),
        (CALL | {"response": assistant("blue")}, "--prompt-field request.messages --answer-field response"),
        (asked(messages=[user("cat"), assistant("r", prefix=True)]), '"prefix"'),
        (asked(messages=MESSAGES[:2], continue_final_message=True), '"continue_final_message"'),
        (asked(messages=[user([{"type": "image_url", "image_url": {"url": "a.png"}}])]), "image_url"),
        (CALL | {"label": False}, "bad answer"),
        ({"request": "cat", "response": "red"}, "no known shape"),
    ],
)
def test_what_is_no_whole_chat_completion_is_refused_by_name(record, words):
    with pytest.raises(RecordError, match=words):
        example_of(record)


@pytest.mark.parametrize("response", ["blue", assistant("blue")])
def test_the_flags_that_the_error_names_read_a_bare_answer(response):
    example = example_of(CALL | {"response": response}, prompt_field="request.messages", answer_field="response")
    assert trained_texts(STOCK, example) == ["blue<|im_end|>"]


def test_a_record_of_another_shape_is_not_taken_for_the_call_beside_it():
    record = CALL | chat("ping", "pong")
    assert trained_texts(STOCK, example_of(record)) == ["pong<|im_end|>"]
    assert trained_texts(STOCK, example_of(record, shape="request/response")) == ["blue<|im_end|>"]


def test_an_overlong_call_is_dropped_and_not_cut_at_an_answer_of_its_history():
    store = stored(jsonl("a.jsonl", trace("dog", calls=3)))
    lengths = store.index(0).lengths.tolist()
    account = select(store, find_data_spec("causal").store_splitter(store, lengths[1] + 3)).account
    assert (account.tally.examples_dropped, account.tally.examples_cut) == (1, 0)
    assert account.tally.tokens_planned == lengths[0] + lengths[1]


def test_dropped_calls_are_listed_with_their_lines():
    store = stored(jsonl("a.jsonl", [answered(choice(assistant("b"), "length")), CALL, CALL | {"status": 500}]))
    listed = [(entry["line"], entry["reason"]) for entry in read_jsonl(store.folder / "dropped.jsonl")]
    assert listed == [(1, "finish_reason length"), (3, "failed call")]
