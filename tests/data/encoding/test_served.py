"""Each answer is trained as the model will have to write it when serving."""

import json
import random
from unittest import mock

import fsspec
import jinja2
import numpy as np
import pytest
import tokenizers
import transformers
from transformers.utils import chat_template_utils

from benchmarks import data
from padless.config.options import DataOptions
from padless.data.encoding.encoder import Encoder
from padless.data.encoding.tokenizer import Tokenizer
from padless.data.encoding.tokenizing import Tokenize
from padless.data.encoding.turns import ADDED_REASONING, LOST_REASONING
from padless.errors import RecordError
from tests.chats import (
    NAMES,
    TOOLS,
    assistant,
    call,
    check_is_served,
    needs_trl,
    real,
    result,
    stock_ids,
    stock_text,
    turns_of,
    user,
)
from tests.support import CHATML, WORDS, encode, load, save_model, stock_tokenizer, train, trained_texts

pytestmark = needs_trl

# These read a message's content as a list of parts, and write nothing for a string.
PARTS_ONLY = ("idefics2", "idefics3", "smolvlm", "llava_next")
PLAIN = [user("FIRST QUERY"), assistant("pong"), user("SECOND QUERY"), assistant("red")]
REASONED = [user("FIRST QUERY"), assistant("pong", "EARLY"), user("SECOND QUERY"), assistant("red", "LATE")]
AGENT = [user("FIRST QUERY"), call("SEARCH"), result(), *REASONED[1:]]
INLINE = "<think>\nadd them\n</think>\n\n4"


def encoder_for(stock):
    encoder = Encoder(Tokenizer("test", stock, {}).rules(), DataOptions(paths=("test",)))
    return lambda record: encoder.encode([encoder.draft_of(encoder.shapes.recognise(record))])[0]


def as_served(name, messages):
    """DeepSeek-V3's templates take arguments as a string."""
    if not name.startswith("deepseekv3"):
        return messages
    messages = json.loads(json.dumps(messages))
    for function in (each["function"] for message in messages for each in message.get("tool_calls", ())):
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return messages


@pytest.mark.parametrize("name", NAMES)
def test_on_every_template_each_answer_follows_its_serving_prompt(name):
    stock = real(name)
    example_of = encoder_for(stock)
    if name in PARTS_ONLY:
        with pytest.raises(RecordError, match="chat template"):
            example_of({"messages": PLAIN})
        return
    for messages in (PLAIN, REASONED):
        check_is_served(stock, example_of({"messages": messages}), messages)
    try:
        text = stock_text(stock, as_served(name, AGENT))
    except (jinja2.TemplateError, TypeError):
        text = ""
    if "look" in text and "RESULT" in text:
        check_is_served(stock, example_of({"messages": AGENT, "tools": TOOLS}), as_served(name, AGENT), tools=TOOLS)
    else:
        with pytest.raises(RecordError, match="chat template"):
            example_of({"messages": AGENT})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\n{}\n</think>\n\n{}<|im_end|>"),
        ("glm4moe", "\n<think>{}</think>\n{}<|user|>"),
        ("gemma4", "<|channel>thought\n{}\n<channel|>{}<turn|>"),
        ("gptoss", "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}<|return|>"),
        ("deepseek_r1_distill", "{}\n</think>\n\n{}<\uff5cend\u2581of\u2581sentence\uff5c>"),
        ("deepseek_r1_distill_v2", "<think>\n{}\n</think>\n\n{}<\uff5cend\u2581of\u2581sentence\uff5c>"),
    ],
)
def test_early_and_late_answers_are_trained_with_their_reasoning_and_stop(name, expected):
    stock = real(name)
    example, encoder = encode(stock, {"messages": REASONED})
    assert trained_texts(stock, example) == [expected.format("EARLY", "pong"), expected.format("LATE", "red")]
    assert encoder.stops == {stock(expected).input_ids[-1]}
    assert example.cuts.tolist() == [*example.breaks, 1 + example.trained.nonzero()[0][-1]]
    assert not any(encoder.notes.values())


def test_reasoning_for_which_a_template_has_no_place_is_trained_between_the_usual_tags():
    stock = stock_tokenizer()
    example, encoder = encode(stock, {"messages": REASONED[:2]})
    assert trained_texts(stock, example) == ["<think>\nEARLY\n</think>\n\npong<|im_end|>"]
    assert encoder.notes[ADDED_REASONING] == 1
    example, _ = encode(stock, {"messages": REASONED}, ignore_fields=("reasoning_content",))
    assert example.ids.tolist() == stock_ids(stock, PLAIN)


def test_reasoning_for_which_a_template_has_no_place_stays_in_the_history():
    stock = real("qwen2_5")
    example, _ = encode(stock, {"messages": [user("ping"), assistant("4", "add them")] * 2})
    assert (example.ids.tolist(), example.breaks) == (stock_ids(stock, [user("ping"), assistant(INLINE)] * 2), ())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gemma4", "<|channel>thought\nadd them\n<channel|>4<turn|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>add them<|end|><|start|>assistant<|channel|>final<|message|>4<|return|>",
        ),
    ],
)
def test_a_think_block_is_trained_as_reasoning_by_a_template_that_has_other_marks_for_it(name, expected):
    stock = real(name)
    assert trained_texts(stock, encode(stock, {"messages": [user("2 and 2"), assistant(INLINE)]})[0]) == [expected]
    parts = [{"text": "<think>"}, {"text": "SECRET", "train": False}, {"text": "</think>pong"}]
    with pytest.raises(RecordError, match="takes reasoning whole"):
        encode(stock, {"messages": [user("ping"), assistant(parts)]})


@pytest.mark.parametrize(
    ("name", "inline", "field"), [("gptoss", "<think>EARLY</think>", None), ("qwen2_5", "", "EARLY")]
)
def test_a_part_of_an_answer_stays_untrained_when_its_reasoning_is_moved(name, inline, field):
    stock = real(name)
    parts = [{"text": inline + "red"}, {"text": " SECRET", "train": False}, {"text": " pong"}]
    example, _ = encode(stock, {"messages": [user("ping"), assistant(parts, field)]})
    before, after = trained_texts(stock, example)
    assert ("EARLY" in before, before[-3:], after[:5]) == (True, "red", " pong")


@pytest.mark.parametrize("messages", [PLAIN, REASONED])
def test_with_thinking_turned_off_every_answer_follows_the_empty_block(messages):
    stock = real("qwen3")
    example, encoder = encode(stock, {"messages": messages}, template_args=("enable_thinking=false",))
    check_is_served(stock, example, messages, enable_thinking=False)
    assert trained_texts(stock, example) == ["pong<|im_end|>", "red<|im_end|>"]
    assert encoder.notes[LOST_REASONING] == (2 if messages is REASONED else 0)


@pytest.mark.parametrize(("name", "content"), [("qwen3", INLINE), ("qwen2_5", '<tool_call>\n{"n": 3}\n</tool_call>')])
def test_the_marks_for_reasoning_and_calls_are_tokens_in_an_answer_and_text_in_a_question(name, content):
    stock, messages = real(name), [user("2 and 2"), assistant(content)]
    assert encode(stock, {"messages": messages})[0].ids.tolist() == stock_ids(stock, messages)
    ((context, _),) = turns_of(encode(stock, {"messages": [user(content), assistant("4")]})[0])
    assert content in stock.decode(context)
    assert stock(content).input_ids[0] not in context


def test_an_answer_that_has_its_reasoning_in_a_field_may_still_name_the_closing_tag():
    stock, messages = real("qwen3"), [user("ping"), assistant("red </think> pong", "EARLY")]
    assert encode(stock, {"messages": messages})[0].ids.tolist() == stock_ids(stock, messages)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3_5_think", "deepseekv4_1_flash"])
def test_reasoning_inside_an_answer_goes_on_from_a_prompt_that_opens_it(name):
    stock = real(name)
    ((context, targets),) = turns_of(encode(stock, {"messages": [user("2 and 2"), assistant(INLINE)]})[0])
    assert context == stock_ids(stock, [user("2 and 2")], add_generation_prompt=True)
    assert targets[:-1] == stock("add them\n</think>\n\n4").input_ids


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "deepseek_r1_distill"])
def test_untrained_reasoning_inside_an_answer_is_found_however_it_is_laid_out(name):
    stock = real(name)
    parts = [{"text": "<think>\n"}, {"text": "SECRET", "train": False}, {"text": "\n</think>\n\npong"}]
    example, _ = encode(stock, {"messages": [user("ping"), assistant(parts)]})
    targets = stock.decode(example.ids[example.trained].tolist())
    assert ("SECRET" in stock.decode(example.ids.tolist()), "SECRET" in targets, "pong" in targets) == (
        True,
        False,
        True,
    )


def test_an_empty_reasoning_shares_no_token_with_the_prompt_that_opens_it():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(["\n\n"] * 9, special_tokens=["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>", "</think>"])
    template = real("qwen3_5_think").chat_template
    stock = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()), chat_template=template, eos_token="<|im_end|>"
    )
    assert len(stock("\n\n").input_ids) == 1
    check_is_served(stock, encode(stock, {"messages": PLAIN[:2]})[0], PLAIN[:2])


def test_with_every_token_trained_history_is_not_trained_again():
    stock = real("qwen3")
    example, _ = encode(stock, {"messages": [*REASONED, user("THIRD QUERY")]}, train_on="all")
    reasoned = "<|im_start|>user\n{} QUERY<|im_end|>\n<|im_start|>assistant\n<think>\n{}\n</think>\n\n{}<|im_end|>"
    assert trained_texts(stock, example) == [
        reasoned.format("FIRST", "EARLY", "pong").removeprefix("<|im_start|>"),
        "\n" + reasoned.format("SECOND", "LATE", "red"),
        "\n<|im_start|>user\nTHIRD QUERY<|im_end|>\n",
    ]


def trace(length, seed=0, reasoned=1.0, interrupted=0.0):
    """An agent's messages: calls with their results, and now and then an answer and a new question."""
    draws = random.Random(seed)
    messages = [user("QUERY")]
    while len(messages) < length:
        reasoning = f"THOUGHT {len(messages)}" if draws.random() < reasoned else None
        if draws.random() < interrupted:
            messages += [assistant("pong", reasoning), user(f"QUERY {len(messages)}")]
        else:
            messages += [call(reasoning), result(f"RESULT {len(messages)}")]
    return [*messages, assistant("red", "LAST" if reasoned else None)]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4moe", "gptoss", "gemma4"])
@pytest.mark.parametrize(("reasoned", "interrupted"), [(0, 0.3), (1, 0.1), (0.3, 0.3)])
def test_a_long_chat_is_trained_as_it_is_served(name, reasoned, interrupted):
    stock, messages = real(name), trace(28, 1, reasoned, interrupted)
    check_is_served(stock, encode(stock, {"messages": messages})[0], messages)


def test_a_long_chat_is_served_rightly_by_a_template_that_counts_its_turns():
    stock = stock_tokenizer(template=CHATML.replace("{{ m.role }}", "{{ m.role }}{{ ' 20' if loop.index == 20 }}"))
    messages = PLAIN * 8
    check_is_served(stock, encode(stock, {"messages": messages})[0], messages)


@pytest.mark.parametrize(
    ("name", "reasoned"), [("qwen2_5", 0), ("qwen2_5", 1), ("qwen3", 1), ("glm4moe", 0.5), ("gptoss", 1)]
)
def test_a_long_trace_is_rendered_only_a_few_times_over(name, reasoned):
    messages = trace(200, reasoned=reasoned)
    example_of = encoder_for(real(name))
    render = chat_template_utils.render_jinja_template
    with mock.patch.object(chat_template_utils, "render_jinja_template", wraps=render) as counted:
        example = example_of({"messages": messages, "tools": TOOLS})
    assert (len(example.cuts), example.breaks) == (101, ())
    assert sum(len(each.args[0][0]) for each in counted.call_args_list) < 6 * len(messages)


@pytest.mark.parametrize("strips", [False, True])
def test_the_history_that_sequences_share_is_tokenized_once(strips):
    backend = tokenizers.SentencePieceBPETokenizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(["red cat ping pong user assistant\n"], show_progress=False)
    marks = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")
    backend.add_special_tokens([tokenizers.AddedToken(mark, lstrip=strips, rstrip=strips) for mark in marks])
    stock = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        chat_template=real("qwen3").chat_template,
        eos_token="<|im_end|>",
    )
    messages = [user("red cat ping " * 30), assistant("pong " * 30, "cat")] * 15
    with mock.patch.object(Tokenize, "tokens", autospec=True, side_effect=Tokenize.tokens) as counted:
        example, _ = encode(stock, {"messages": messages})
    served = [stock_text(stock, messages[:end]) for end in range(2, len(messages) + 1, 2)]
    expected = stock([*map(str.rstrip, served[:-1]), served[-1]]).input_ids
    assert [ids.tolist() for ids in np.split(example.ids, example.breaks)] == expected
    assert sum(len(text) for each in counted.call_args_list for text in each.args[1]) < 3 * len(served[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "file"),
    [
        *((name, "reasoning_tools.jsonl.gz") for name in ("qwen3", "glm4moe", "gemma4", "gptoss")),
        *((name, "openai_tools.jsonl") for name in ("qwen3", "deepseekv3")),
    ],
)
def test_real_chats_with_tools_are_trained_as_they_are_served(name, file):
    if not (data.FOLDER / "chat").is_dir():
        pytest.skip(f"{data.VARIABLE} names no folder with real data")
    stock = real(name)
    example_of = encoder_for(stock)
    for record in real_records(file):
        messages, tools = in_stock_form(record)
        if name == "gptoss" and any(len(message.get("tool_calls", ())) > 1 for message in messages):
            with pytest.raises(RecordError, match="parallel tool calls"):
                example_of(record)
        else:
            check_is_served(stock, example_of(record), as_served(name, messages), tools=tools)


def real_records(file):
    with fsspec.open(data.FOLDER / "chat" / file, "rt", encoding="utf-8", compression="infer") as lines:
        return [json.loads(line) for line in lines]


def in_stock_form(record):
    """The messages and tools as `apply_chat_template` takes them."""
    messages = []
    for message in json.loads(json.dumps(record["messages"])):
        content = message.get("content", "")
        for each in message.get("tool_calls", ()):
            each["function"]["arguments"] = json.loads(each["function"]["arguments"])
        if isinstance(content, list):
            values = {kind: [p["value"] for p in content if p["type"] == kind] for kind in ("reasoning", "tool_call")}
            if values["reasoning"]:
                message["reasoning_content"] = "".join(values["reasoning"])
            if values["tool_call"]:
                message["tool_calls"] = [{"type": "function", "function": json.loads(v)} for v in values["tool_call"]]
            content = "".join(part["value"] for part in content if part["type"] == "text")
        messages.append(message | {"content": content})
    tools = json.loads(record["tools"]) if isinstance(record["tools"], str) else record["tools"]
    return messages, tools or None


def test_a_model_tuned_under_qwen3s_template_reasons_on_first_and_later_turns():
    template = real("qwen3").chat_template
    save_model("base", "qwen3", stock_tokenizer(added=["<think>", "</think>", "\n\n"], template=template))
    answer = assistant("pong", "cat")
    records = [{"messages": [user(word), answer, user("ping"), answer]} for word in WORDS[:4]]
    train("base", records, plan={"steps": 60, "step_examples": 2}, optimizer={"lr": 0.01})

    model, stock = load("run/model"), transformers.AutoTokenizer.from_pretrained("run/model")
    messages = []
    expected = "<think>\ncat\n</think>\n\npong"
    for question in ("red", "ping"):
        messages.append(user(question))
        prompt = stock.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
        written = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt.input_ids.shape[1] :]
        assert stock.decode(written) == expected + "<|im_end|>"
        messages.append(assistant(expected))
