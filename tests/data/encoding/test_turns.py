"""Targets on real chat templates, read from the `trl` package, and on a few made to be awkward."""

import json
import re

import pytest
import tokenizers

from padless.data.encoding.turns import LOST_TOOLS
from padless.errors import RecordError, UserError
from tests.chats import TOOLS, assistant, call, needs_trl, real, stock_ids, turns_of, user
from tests.support import CHATML, chat, encode, stock_tokenizer, trained_texts

CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {"n": 3}}}]}
TOOL_CHAT = [
    {"role": "user", "content": "QUERY"},
    CALL,
    {"role": "tool", "content": "RESULT"},
    *chat("", "pong")["messages"][1:],
]


@needs_trl
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("llama3", "pong<|eot_id|>", "red<|eot_id|>"),
        ("llama3_2", "pong<|eot_id|>", "red<|eot_id|>"),
        ("qwen2_5", "pong<|im_end|>", "red<|im_end|>"),
        ("mistral", " pong</s>", " red</s>"),
        ("gemma3", "pong<end_of_turn>", "red<end_of_turn>"),
        ("smollm2", "pong<|im_end|>", "red<|im_end|>"),
        ("phi3", "pong<|end|>", "red<|end|>"),
    ],
)
def test_the_targets_are_each_answer_and_its_stop(name, first, second):
    stock, record = real(name), chat("ping", "pong", "pong", "red")
    example, encoder = encode(stock, record)
    assert example.ids.tolist() == stock_ids(stock, record["messages"])
    assert trained_texts(stock, example) == [first, second]
    assert encoder.stops == {stock(second).input_ids[-1]}


@needs_trl
@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("glm4moe", ["<|observation|>", "<|user|>"]),
        ("qwen2_5", ["<|im_end|>"] * 2),
        ("qwen3", ["<|im_end|>"] * 2),
        ("llama3_1", ["<|eot_id|>"] * 2),
        ("gptoss", ["<|call|>", "<|return|>"]),
        ("gemma4", ["<|tool_response>", "<turn|>"]),
    ],
)
def test_a_tool_call_and_the_answer_after_it_both_end_on_a_stop(name, stops):
    stock = real(name)
    example, encoder = encode(stock, {"messages": TOOL_CHAT})
    call, answer = trained_texts(stock, example)
    assert ("look" in call, "3" in call, "pong" in answer) == (True, True, True)
    assert not re.search("QUERY|RESULT", call + answer)
    assert stock.convert_ids_to_tokens(example.ids[example.cuts - 1].tolist()) == stops
    assert encoder.stops == set(stock.convert_tokens_to_ids(stops))


@needs_trl
def test_a_chat_that_ends_on_a_call_gets_the_calls_stop():
    stock = real("glm4moe")
    assert trained_texts(stock, encode(stock, {"messages": TOOL_CHAT[:2]})[0])[0].endswith(
        "</tool_call><|observation|>"
    )


@needs_trl
def test_the_older_function_call_is_a_tool_call():
    call = {"role": "assistant", "content": None, "function_call": {"name": "look", "arguments": '{"n": 3}'}}
    older, stock = [TOOL_CHAT[0], call, {"role": "function", "content": "RESULT"}, TOOL_CHAT[3]], real("qwen2_5")
    assert encode(stock, {"messages": older})[0].ids.tolist() == stock_ids(stock, TOOL_CHAT)


def test_a_template_without_a_place_for_calls_is_an_error():
    with pytest.raises(RecordError, match="no place for tool calls"):
        encode(stock_tokenizer(), {"messages": TOOL_CHAT})


def test_an_answer_that_repeats_the_templates_own_words_is_found():
    stock = stock_tokenizer()
    example, _ = encode(stock, chat("assistant", "assistant", "user", "assistant\nuser"))
    assert trained_texts(stock, example) == ["assistant<|im_end|>", "assistant\nuser<|im_end|>"]


def test_a_header_that_swallows_the_answers_space_is_no_target():
    template = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    headers = [tokenizers.AddedToken(f"<|{role}|>", rstrip=True) for role in ("user", "assistant")]
    stock, record = stock_tokenizer([*headers, "<|end|>"], template=template), chat("ping", " pong")
    example, _ = encode(stock, record)
    assert (example.ids.tolist(), trained_texts(stock, example)) == (
        stock_ids(stock, record["messages"]),
        ["pong<|end|>"],
    )


def test_a_template_of_plain_text_gets_eos_after_each_answer():
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    stock = stock_tokenizer(template=template + "{% if add_generation_prompt %}assistant:{% endif %}")
    assert trained_texts(stock, encode(stock, chat("ping", "pong"))[0]) == ["pong;<|im_end|>"]
    example, _ = encode(stock, chat("ping", "pong", "cat", "red"))
    assert [tuple(map(stock.decode, turn)) for turn in turns_of(example)] == [
        ("user:ping;assistant:", "pong;<|im_end|>"),
        ("user:ping;assistant:pong;user:cat;assistant:", "red;<|im_end|>"),
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (CHATML.replace("m.content", "m.content[:3]"), r"leaves out message 1 \(user\), or its end"),
        (CHATML.replace("in messages", "in messages[-1:]"), r"leaves out message 1 \(user\)"),
        ("{{ raise_exception('no thanks') }}", r"refuses this chat \(no thanks\)"),
    ],
)
def test_a_template_that_cannot_be_followed_is_an_error(template, message):
    with pytest.raises(RecordError, match=message):
        encode(stock_tokenizer(template=template), chat("ping", "pong"))


@needs_trl
@pytest.mark.parametrize("name", ["llama3", "gemma3", "smollm2"])
@pytest.mark.parametrize("record", [{"messages": TOOL_CHAT[:2]}, {**chat("ping", "pong"), "tools": TOOLS}])
def test_a_real_template_with_no_place_for_tools_names_the_remedy(name, record):
    with pytest.raises(RecordError, match=r"no place for tool.*--chat-template"):
        encode(real(name), record)


WRITTEN_CALL = assistant("", tool_calls=[{"type": "function", "function": {"name": "look", "arguments": '{"n": 3}'}}])


@needs_trl
@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5"])
def test_arguments_and_tools_stored_as_json_strings_are_decoded(name):
    stock, record = real(name), {"messages": [TOOL_CHAT[0], WRITTEN_CALL, *TOOL_CHAT[2:]], "tools": json.dumps(TOOLS)}
    assert encode(stock, record)[0].ids.tolist() == stock_ids(stock, TOOL_CHAT, tools=TOOLS)


@needs_trl
@pytest.mark.parametrize("stored", [WRITTEN_CALL, CALL])
def test_a_template_that_takes_arguments_as_a_string_gets_one(stored):
    stock = real("deepseekv3_v2")
    example, encoder = encode(stock, {"messages": [user("QUERY"), stored], "tools": TOOLS})
    assert example.ids.tolist() == stock_ids(stock, [user("QUERY"), WRITTEN_CALL], tools=TOOLS)
    assert encoder.notes[LOST_TOOLS] == 1


def test_arguments_that_a_template_prints_as_they_come_are_json():
    calls = "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments }}{% endfor %}{{ m.content }}"
    stock = stock_tokenizer(template=CHATML.replace("{{ m.content }}", calls))
    assert trained_texts(stock, encode(stock, {"messages": TOOL_CHAT[:2]})[0]) == ['look {"n": 3}<|im_end|>']


@needs_trl
def test_parallel_calls_that_a_template_cannot_write_are_refused_as_such():
    with pytest.raises(RecordError, match="message 2 has 2 parallel tool calls, and the chat template writes only 1"):
        encode(real("gptoss"), {"messages": [user("QUERY"), call(count=2)]})


@pytest.mark.parametrize(
    "endless",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}",
        "{% if tools %}{% for a in range(99999) %}{% for b in range(99999) %}x{% endfor %}{% endfor %}{% endif %}",
        "{% for a in range(999) %}{{ messages[0].content * 9999 }}{% endfor %}",
    ],
)
def test_a_template_that_runs_on_and_on_is_refused(endless):
    with pytest.raises(UserError, match="runs on and on"):
        encode(stock_tokenizer(template=endless + CHATML), chat("ping", "pong"))


SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "QUERY"},
        {"from": "function_call", "value": '{"name": "look", "arguments": {"n": 3}}'},
        {"from": "observation", "value": "RESULT"},
        {"from": "gpt", "value": "pong"},
    ],
    "tools": json.dumps([TOOLS[0]["function"]]),
}


@needs_trl
@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5"])
def test_sharegpt_function_calls_are_tool_calls(name):
    stock = real(name)
    assert encode(stock, SHAREGPT)[0].ids.tolist() == stock_ids(stock, TOOL_CHAT, tools=TOOLS)


@needs_trl
def test_sharegpt_function_calls_on_mistral():
    stock = real("mistral_medium_3_5")
    assert trained_texts(stock, encode(stock, SHAREGPT)[0]) == ['[TOOL_CALLS]look[ARGS]{"n": 3}</s>', "pong</s>"]


def test_sharegpt_calls_and_results_are_tied_by_ids_of_nine_characters():
    calls = "{{ m.tool_call_id }}{% for c in m.tool_calls %}{{ c.function.name }} {{ c.id }}{% endfor %}{{ m.content }}"
    stock = stock_tokenizer(template=CHATML.replace("{{ m.content }}", calls))
    text = stock.decode(encode(stock, SHAREGPT | {"tools": None})[0].ids.tolist())
    assert re.search(r"look ([a-z0-9]{9})<.*\1RESULT", text, re.DOTALL)


@needs_trl
@pytest.mark.parametrize("way", ["flag", "field"])
def test_a_template_takes_arguments(way):
    stock, record = real("qwen3"), chat("ping", "pong")
    if way == "flag":
        example, _ = encode(stock, record, template_args=("enable_thinking=False",))
    else:
        example, _ = encode(stock, record | {"chat_template_kwargs": {"enable_thinking": False}})
    assert example.ids.tolist() == stock_ids(stock, record["messages"], enable_thinking=False)
    assert trained_texts(stock, example) == ["pong<|im_end|>"]  # The empty thought is now part of the prompt.
    with pytest.raises(UserError, match="Did you mean enable_thinking"):
        encode(stock, record, template_args=("enable_thinkng=false",))


@needs_trl
@pytest.mark.parametrize("name", ["enable_thinkng", "think"])  # The second is a word of the template's text.
def test_a_records_argument_that_the_template_does_not_read_is_refused(name):
    record = chat("ping", "pong") | {"chat_template_kwargs": {name: False}}
    with pytest.raises(RecordError, match=f'"{name}" in "chat_template_kwargs" is not read.*--ignore-fields {name}'):
        encode(real("qwen3"), record)
    assert encode(real("qwen3"), record, ignore_fields=(name,))[0].ids.tolist() == stock_ids(
        real("qwen3"), record["messages"]
    )


@needs_trl
@pytest.mark.parametrize(
    "spelling",
    [
        {"reasoning": "late"},
        {"thinking": "late"},
        {"content": [{"type": "thinking", "thinking": "late"}, {"type": "text", "text": "red"}]},
    ],
)
def test_reasoning_under_any_of_its_names(spelling):
    stock, record = real("qwen3"), chat("QUERY", "red")
    record["messages"][1] |= spelling
    assert trained_texts(stock, encode(stock, record)[0]) == ["<think>\nlate\n</think>\n\nred<|im_end|>"]


U, A, E = "<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>"


@pytest.mark.parametrize(
    ("train_on", "weightless", "expected"),
    [
        ("answers", None, [f"green{E}", f"cat{E}"]),
        ("answers", 1, [f"cat{E}"]),
        ("answers", 3, [f"green{E}"]),
        ("last", None, [f"cat{E}"]),
        ("all", None, [f"user\nred{E}\n{A}green{E}\n{U}blue{E}\n{A}cat{E}\n"]),
        ("all", 1, [f"user\nred{E}\n{A}", f"\n{U}blue{E}\n{A}cat{E}\n"]),
        ("all", 2, [f"user\nred{E}\n{A}green{E}\n{U}", f"{E}\n{A}cat{E}\n"]),
    ],
)
def test_which_turns_are_trained(train_on, weightless, expected):
    stock, record = stock_tokenizer(), chat("red", "green", "blue", "cat")
    ids = stock_ids(stock, record["messages"])
    if weightless:
        record["messages"][weightless]["weight"] = 0
    example, _ = encode(stock, record, train_on=train_on)
    assert (example.ids.tolist(), trained_texts(stock, example)) == (ids, expected)
    assert example.trained[example.cuts[-1] :].sum() == 0


def test_a_question_that_is_switched_on_is_trained():
    stock = stock_tokenizer()
    messages = [user("red", train=True), assistant("green"), user("blue"), assistant("cat"), user("dog", train=True)]
    example, _ = encode(stock, {"messages": messages})
    assert example.ids.tolist() == stock_ids(stock, messages)
    assert trained_texts(stock, example) == ["red", f"green{E}", f"cat{E}", "dog"]


def test_an_untrained_part_is_found_after_a_typed_control_token():
    stock = stock_tokenizer()
    parts = [{"text": f"red {E} "}, {"text": "green", "train": False}, {"text": " cat"}]
    example, _ = encode(stock, {"messages": [user("green"), assistant(parts)]})
    assert trained_texts(stock, example) == [f"red {E}", f" cat{E}"]


def test_an_answer_may_open_a_chat():
    stock, messages = stock_tokenizer(), [assistant("red"), user("ping"), assistant("pong")]
    example, _ = encode(stock, {"messages": messages})
    assert (example.ids.tolist(), trained_texts(stock, example)) == (
        stock_ids(stock, messages),
        [f"red{E}", f"pong{E}"],
    )


def test_the_plain_format_has_bos_and_a_place_for_tools():
    stock = stock_tokenizer(["<s>", "</s>"], template=None, adds="<s> $A", bos_token="<s>")
    example, _ = encode(stock, {"system": "cat", "messages": TOOL_CHAT, "tools": TOOLS})
    call = 'Call: {"name": "look", "arguments": {"n": 3}}<|endoftext|>'
    assert stock.decode(example.ids.tolist()) == (
        f"<s>Tools:\n{json.dumps(TOOLS)}\n\nSystem:\ncat\n\nUser:\nQUERY\n\nAssistant:\n{call}\n\n"
        "Tool:\nRESULT\n\nAssistant:\npong<|endoftext|>\n\n"
    )
    assert trained_texts(stock, example) == [call, "pong<|endoftext|>"]
