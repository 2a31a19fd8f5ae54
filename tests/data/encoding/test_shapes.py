import json
from datetime import date

import pytest

from padless.data.encoding.example import Kind
from padless.data.encoding.shapes import Dropped
from padless.errors import RecordError
from tests.support import chat, encode, stock_tokenizer, trained_texts

STOCK = stock_tokenizer()
SYSTEM = {"role": "system", "content": "dog"}


def turns(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


@pytest.mark.parametrize(
    ("shape", "record", "messages"),
    [
        ("prompt/completion", {"prompt": "ping", "completion": "pong"}, ["ping", "pong"]),
        ("prompt/response", {" Prompt": "ping", "RESPONSE ": "pong"}, ["ping", "pong"]),
        ("input/output", {"input": "ping", "output": "pong"}, ["ping", "pong"]),
        ("question/answer", {"question": "ping", "answer": 42}, ["ping", "42"]),
        ("question/answer", {"question": "ping", "context": "red", "answer": "pong"}, ["ping\n\nred", "pong"]),
        ("alpaca", {"instruction": "ping", "input": "", "output": "pong"}, ["ping", "pong"]),
        ("alpaca", {"instruction": "ping", "input": "red", "output": "pong"}, ["ping\n\nred", "pong"]),
        ("alpaca", {"instruction": "c", "output": "d", "history": [["a", "b"]]}, ["a", "b", "c", "d"]),
        ("dolly", {"instruction": "ping", "context": "red", "response": "pong"}, ["ping\n\nred", "pong"]),
        ("sharegpt", {"conversations": turns(("human", "ping"), ("GPT ", "pong"))}, ["ping", "pong"]),
        ("messages", {**chat("ping", "pong"), "prompt": "ping", "text": None}, ["ping", "pong"]),
        ("messages", {"messages": '[{"role": "user", "content": "a"}, {"role": "gpt", "content": "b"}]'}, "ab"),
    ],
)
def test_each_shape_is_named_and_gives_the_ids_of_its_chat(shape, record, messages):
    example, encoder = encode(STOCK, record)
    assert example.ids.tolist() == STOCK.apply_chat_template(chat(*messages)["messages"], return_dict=False)
    assert trained_texts(STOCK, example) == [f"{answer}<|im_end|>" for answer in messages[1::2]]
    assert encoder.shapes.found == {shape: 1}


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": turns(("system", "dog"), ("human", "ping"), ("gpt", "pong"))},
        {"system": "dog", "conversations": turns(("human", "ping"), ("gpt", "pong"))},
        {"system": "dog", "instruction": "ping", "output": "pong"},
        {"system": "dog", "prompt": "ping", "completion": "pong"},
    ],
)
@pytest.mark.parametrize("plain_prompts", [False, True])
def test_a_system_prompt_is_never_dropped(record, plain_prompts):
    expected = STOCK.apply_chat_template([SYSTEM, *chat("ping", "pong")["messages"]], return_dict=False)
    if plain_prompts and "conversations" not in record:
        separator = "\n\n" if "instruction" in record else ""
        expected = STOCK(f"dog\n\nping{separator}pong<|endoftext|>").input_ids
    assert encode(STOCK, record, plain_prompts=plain_prompts)[0].ids.tolist() == expected


def test_with_no_template_a_completion_is_joined_and_an_instruction_takes_the_plain_format():
    stock = stock_tokenizer(template=None)
    joined, _ = encode(stock, {"prompt": "ping", "completion": " pong"})
    instructed, _ = encode(stock, {"instruction": "ping", "output": "pong"})
    plainly, _ = encode(stock, {"instruction": "ping", "output": "pong"}, plain_prompts=True)
    assert [stock.decode(example.ids.tolist()) for example in (joined, instructed, plainly)] == [
        "ping pong<|endoftext|>",
        "User:\nping\n\nAssistant:\npong<|endoftext|>\n\n",
        "ping\n\npong<|endoftext|>",
    ]


@pytest.mark.parametrize(
    ("record", "flags", "same"),
    [
        ({"Meta": {"Body ": "red"}, "text": "no"}, {"text_field": "meta.body"}, {"text": "red"}),
        ({"a.b": "red", "a": {"b": "no"}}, {"text_field": "a.b"}, {"text": "red"}),
        ({"a": '{"b": ["no", "red"]}'}, {"text_field": "a.b.1"}, {"text": "red"}),
        ({"chosen": chat("a", "b")["messages"]}, {"text_field": "chosen"}, chat("a", "b")),
        ({"q": "a", "r": {"text": ["b"]}}, {"prompt_field": "q", "answer_field": "r.text.0"}, chat("a", "b")),
        ({"instruction": "a", "output": "b", "text": "no"}, {"shape": "alpaca"}, chat("a", "b")),
    ],
)
def test_flags_name_the_fields(record, flags, same):
    assert encode(STOCK, record, **flags)[0].ids.tolist() == encode(STOCK, same)[0].ids.tolist()


@pytest.mark.parametrize(
    ("record", "ids", "trained", "cuts"),
    [
        ({"input_ids": [5, 0, 7]}, [5, 0, 7], [0, 1, 1], None),
        ({"input_ids": "[5, 6]", "labels": "[5, 6]"}, [5, 6], [0, 1], None),
        ({"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 1, 0]}, [5, 6, 0], [0, 1, 1], None),
        (
            {"input_ids": [4, 5, 6, 7, 8, 9], "labels": [4, -100, 6, -100, 8, -100]},
            [4, 5, 6, 7, 8, 9],
            [0, 0, 1, 0, 1, 0],
            [3, 5],
        ),
        ({"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}, [5, 6, 7], [0, 0, 1], [3]),
    ],
)
def test_ready_ids_are_taken_as_they_are(record, ids, trained, cuts):
    example, _ = encode(STOCK, record)
    assert (example.ids.tolist(), example.trained.astype(int).tolist()) == (ids, trained)
    assert (example.kind, example.cuts.tolist()) == ((Kind.CHAT, cuts) if cuts else (Kind.DOCUMENT, []))


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"text": None}, "empty"),
        ({"text": " \n"}, "empty"),
        ({"messages": []}, "empty"),
        ({"messages": "[]"}, "empty"),
        (chat("ping"), "no assistant turn"),
        (chat("ping", " "), "empty answer"),
        ({"prompt": "ping", "completion": " "}, "empty answer"),
        ({"text": None, "question": "ping", "answer": None}, "empty answer"),
        ({"input_ids": [5, 6], "labels": [5, -100]}, "no target"),
    ],
)
def test_a_record_with_nothing_to_learn_is_dropped_with_its_reason(record, reason):
    assert encode(STOCK, record)[0] == Dropped(reason)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"id": 1, "body": "red"}, r'among its fields \("id", "body"\). Pass --text-field'),
        ({"completion": "red"}, "no known shape"),
        ({"data": [{"text": "red"}]}, 'If "data" holds the records'),
        ({"text": 7}, '"text" is 7, not text'),
        ({"text": "a", "Text": "b"}, "differ only in case"),
        ({"text": "red", **chat("a", "b")}, 'both "text" and "messages".*--shape text or --shape messages'),
        ({"instruction": "a", "input": "", "output": "b", "text": "c"}, "--shape text or --shape alpaca"),
        ({"messages": [{"role": "asistant", "content": "a"}]}, 'role "asistant" is not one of'),
        ({"messages": [{"who": "human", "said": "a"}]}, 'Give it "role" and "content"'),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "a part of a message"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "unshifted"),
        ({"input_ids": [5, 6], "labels": [5]}, 'has 2 "input_ids" and 1 "labels"'),
        ({"input_ids": [5, 9999]}, "has the id 9999"),
        ({"input_ids": [5, 6.5]}, "not a list of whole numbers"),
        ({"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 3]}, "add up to 5, for 4 ids"),
        ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 9]}, "skip some positions"),
    ],
)
def test_a_malformed_record_names_its_fault(record, message):
    with pytest.raises(RecordError, match=message):
        encode(STOCK, record)


@pytest.mark.parametrize(
    ("text", "length"), [("  Red,\t\n the-CAT!  ", 10), ("... !", 0), ("é。", 2), ("!" * 99 + "abc", 3)]
)
def test_characters_are_counted_without_punctuation_or_repeated_space(text, length):
    assert encode(STOCK, {"text": text}, min_characters=length)[0] != Dropped("too few characters")
    assert encode(STOCK, {"text": text}, min_characters=length + 1)[0] == Dropped("too few characters")


def test_tokens_are_counted_with_the_special_ones_on_the_text_as_it_is():
    stock = stock_tokenizer(["<s>", "</s>"], adds="<s> $A")
    example, _ = encode(stock, {"text": "red cat!"}, min_tokens=5, min_characters=7)
    assert stock.convert_ids_to_tokens(example.ids.tolist()) == ["<s>", "red", "Ġcat", "!", "<|endoftext|>"]
    assert encode(stock, {"text": "red cat!"}, min_tokens=6)[0] == Dropped("too few tokens")


def same_example(record, clean, **settings):
    stock = stock_tokenizer(template=None)
    ours, theirs = encode(stock, record, **settings)[0], encode(stock, clean)[0]
    return (ours.ids.tolist(), ours.trained.tolist()) == (theirs.ids.tolist(), theirs.trained.tolist())


def test_messages_written_out_in_a_cell_are_messages():
    question, answer = (clean := chat("ping", "pong"))["messages"]
    assert same_example({"prompt": json.dumps([question]), "completion": json.dumps([answer])}, clean)
    assert same_example({"talk": json.dumps([question, answer])}, clean, text_field="talk")
    with pytest.raises(RecordError, match="is not JSON"):
        same_example({"talk": repr([question, answer])}, clean, text_field="talk")


def with_tool(call, result):
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": result}]
    return {"messages": [{"role": "user", "content": "ping"}, *turns, {"role": "assistant", "content": "pong"}]}


@pytest.mark.parametrize("key", ["args", "Arguments", "input"])
@pytest.mark.parametrize("result", [["Paris", "Rome"], [{"title": "a", "text": "b"}], 7])
def test_nothing_of_a_tools_arguments_or_result_is_lost(key, result):
    clean = with_tool({"name": "f", "arguments": {"city": "X"}}, json.dumps(result))
    assert same_example(with_tool({"name": "f", key: {"city": "X"}}, result), clean)


def test_an_argument_that_json_lacks_is_refused():
    with pytest.raises(RecordError, match="holds a date, which JSON lacks"):
        encode(stock_tokenizer(template=None), with_tool({"name": "f", "arguments": {"day": date(2024, 5, 1)}}, "a"))


def test_other_trainers_switches_are_honoured_and_unknown_keys_named():
    ours, theirs = chat("a", "b", "c", "d"), chat("a", "b", "c", "d")
    ours["messages"][1] |= {"train": False, "value": None, "score": 3}
    theirs["messages"][1]["weight"] = 0
    assert same_example(ours, theirs)
    assert encode(stock_tokenizer(), ours)[1].shapes.unused == {"messages.score": 1}


def test_a_path_into_an_empty_list_is_an_empty_answer():
    record, fields = {"q": "a", "answers": {"text": []}}, {"prompt_field": "q", "answer_field": "answers.text.0"}
    assert encode(stock_tokenizer(), record, **fields)[0].reason == "empty answer"
