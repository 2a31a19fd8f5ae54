"""JSON as pandas and other programs write it."""

import json
from pathlib import Path

import pandas
import pytest

from padless.errors import UserError
from tests.support import chat, examples, stock_tokenizer, stored, texts

CHATS = [chat("ping", "pong")["messages"], chat("red", "green", "cat", "dog")["messages"]]


def saved(content):
    Path("a.json").write_text(content)
    return "a.json"


def rendered(chats):
    return stock_tokenizer().apply_chat_template(chats, return_dict=False)


def ids_in(content, **flags):
    return [ids for ids, _ in examples(stored(saved(content), **flags))]


@pytest.mark.parametrize("orient", [None, "index", "split", "table", "records"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_frame_is_read_as_pandas_saves_it(orient, indent):
    frame = pandas.DataFrame({"id": [1, 2, 3], "text": ["red", None, "cat"]}, index=[10, 2, 7])
    store = stored(saved(frame.to_json(orient=orient, indent=indent)))
    assert (texts(store), store.ledger.records_dropped) == (["red", "cat"], {"empty": 1})


def test_a_frame_may_have_names_for_an_index():
    assert texts(stored(saved(pandas.DataFrame({"text": ["red", "cat"]}, index=["b", "a"]).to_json()))) == [
        "red",
        "cat",
    ]


def test_one_record_of_objects_is_no_frame():
    assert texts(stored(saved('{"meta": {"body": "red"}, "other": {"body": "cat"}}'), text_field="meta.body")) == [
        "red"
    ]
    assert texts(stored(saved('{"text": {"en": "red", "de": "rot"}}'), text_field="text.de")) == ["rot"]
    assert ids_in(json.dumps({"messages": CHATS[0]})) == rendered(CHATS[:1])


def test_nan_is_an_empty_field():
    frame = pandas.DataFrame([{"instruction": "ping", "input": float("nan"), "output": "pong"}])
    assert ids_in(json.dumps(frame.to_dict("records"))) == rendered(CHATS[:1])


@pytest.mark.parametrize("content", ['["red", "cat"]', '[\n "red",\n "cat"\n]\n', '"red"\n"cat"\n'])
def test_bare_strings_are_texts(content):
    assert texts(stored(saved(content))) == ["red", "cat"]


@pytest.mark.parametrize("indent", [None, 1])
def test_bare_lists_of_messages_are_chats(indent):
    one_after_another = "\n".join(json.dumps(messages, indent=indent) for messages in CHATS)
    assert ids_in(one_after_another) == ids_in(json.dumps(CHATS, indent=indent)) == rendered(CHATS)
    assert ids_in(json.dumps(CHATS[1], indent=indent)) == rendered(CHATS[1:])
    assert texts(stored(saved(json.dumps(CHATS[0])), text_field="content")) == ["ping", "pong"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('["ping", "pong"]\n["red", "green"]\n', "a.json:2: this is a second array of strings"),
        ('[["ping", "pong"]]', r'not a JSON object.*to_json\(orient="records", lines=True\)'),
        ('{"text": "red"}\n"cat"\n', "a.json:2: this record is not a JSON object"),
    ],
)
def test_bare_values_that_could_mean_something_else_are_refused(content, message):
    with pytest.raises(UserError, match=message):
        stored(saved(content))
