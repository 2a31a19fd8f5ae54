import numpy as np
import pytest
import tokenizers
import transformers

from padless.data.encoding.encoder import SEAMS, TEMPLATED, TYPED_CONTROLS
from padless.errors import RecordError, UserError
from tests.chats import TOOLS, needs_trl, real, stock_ids, stock_text
from tests.support import CHATML, chat, encode, stock_tokenizer, trained_texts


def tokens(stock, record, **settings):
    example, _ = encode(stock, record, **settings)
    return stock.convert_ids_to_tokens(example.ids.tolist()), example.trained.astype(int).tolist()


@pytest.mark.parametrize(
    ("adds", "expected"),
    [
        (None, (["red", "Ġcat", "<|endoftext|>"], [0, 1, 1])),
        ("<s> $A", (["<s>", "red", "Ġcat", "<|endoftext|>"], [0, 1, 1, 1])),
        ("<s> $A </s>", (["<s>", "red", "Ġcat", "<|endoftext|>"], [0, 1, 1, 1])),
        ("$A </s>", (["red", "Ġcat", "<|endoftext|>"], [0, 1, 1])),
    ],
)
def test_a_document_has_the_tokenizers_bos_and_exactly_one_end(adds, expected):
    assert tokens(stock_tokenizer(["<s>", "</s>"], adds=adds, bos_token="<s>"), {"text": "red cat"}) == expected


def test_a_turns_end_token_ends_a_document_only_on_request():
    stock = stock_tokenizer(["<|end_of_text|>", "<|eot_id|>"])
    assert stock.eos_token == "<|eot_id|>"
    assert tokens(stock, {"text": "red"})[0][-1] == "<|end_of_text|>"
    assert tokens(stock, {"text": "red"}, document_end="<|eot_id|>")[0][-1] == "<|eot_id|>"
    with pytest.raises(UserError, match=r"Did you mean <\|eot_id\|>"):
        tokens(stock, {"text": "red"}, document_end="<|eot|>")


def test_a_template_that_writes_bos_gets_no_second_one():
    stock = stock_tokenizer(["<s>", "<|im_start|>", "<|im_end|>"], template="<s>" + CHATML, adds="<s> $A")
    assert tokens(stock, chat("ping", "pong"))[0][:2] == ["<s>", "<|im_start|>"]


@pytest.mark.parametrize("typed", ["<|im_end|>", "</think>"])
@pytest.mark.parametrize("shape", ["text", "question", "answer", "joined"])
def test_a_typed_control_token_stays_text_and_is_counted(typed, shape):
    stock = stock_tokenizer(added=["</think>", "<b>"], template=CHATML + "{% if 0 %}</think>{% endif %}")
    text = f"what does {typed} <b> mean?"
    record = {
        "text": {"text": text},
        "question": chat(text, "red"),
        "answer": chat("red", text),
        "joined": {"prompt": text, "completion": "red"},
    }[shape]
    example, encoder = encode(stock, record, plain_prompts=True)
    found = stock.convert_ids_to_tokens(example.ids.tolist())
    if typed == "</think>" and shape == "answer":  # There it ends the reasoning.
        assert (found.count(typed), encoder.notes[TYPED_CONTROLS]) == (1, 0)
        return
    assert found.count(typed) == 2 * ("messages" in record and typed == "<|im_end|>")
    assert "<b>" in found  # An added token that the template does not write is an ordinary one.
    assert (text in stock.decode(example.ids.tolist()), encoder.notes[TYPED_CONTROLS]) == (True, 1)


def test_typed_control_tokens_are_tokens_on_request():
    stock = stock_tokenizer()
    assert tokens(stock, {"text": "red<|im_end|>"}, parse_control_tokens=True)[0][1] == "<|im_end|>"


@pytest.mark.parametrize(
    "record",
    [
        {"text": "<s>red cat<|endoftext|>"},
        {"text": "red cat<|endoftext|>\n"},
        {"text": "<s>red cat"},
        {"prompt": "<s>red", "completion": " cat<|endoftext|>"},
    ],
)
def test_a_text_that_has_its_bos_and_end_token_gets_no_second_ones(record):
    stock = stock_tokenizer(["<s>", "</s>"], template=None, adds="<s> $A", bos_token="<s>")
    assert tokens(stock, record, parse_control_tokens=True)[0] == ["<s>", "red", "Ġcat", "<|endoftext|>"]


def test_an_answer_that_has_its_stop_token_gets_no_second_one():
    stock = stock_tokenizer()
    example, _ = encode(stock, chat("ping", "pong<|im_end|>\n"), parse_control_tokens=True)
    assert example.ids.tolist() == stock_ids(stock, chat("ping", "pong")["messages"])


def test_a_text_that_opens_with_a_rare_word_is_not_taken_for_a_templates():
    stock = stock_tokenizer(["<unk>", "</s>"], unk_token="<unk>")
    assert "<unk>" not in tokens(stock, {"text": "<unk> red <unk>"})[0]


@needs_trl
@pytest.mark.parametrize("name", ["qwen2_5", "llama3", "mistral", "glm4moe"])
def test_a_text_that_a_template_wrote_has_the_templates_tokens(name):
    stock, messages = real(name), chat("ping", "pong")["messages"]
    example, _ = encode(stock, {"text": stock_text(stock, messages)})
    assert example.ids[:-1].tolist() == stock_ids(stock, messages)


@needs_trl
@pytest.mark.parametrize("name", ["smollm2", "llama3_1", "mistral", "deepseekv3_v3", "gptoss", "qwen3_5_think"])
def test_a_text_or_prompt_that_a_template_wrote_is_known_with_a_system_prompt_too(name):
    stock, messages = real(name), [{"role": "system", "content": "cat"}, *chat("ping", "pong")["messages"]]
    example, _ = encode(stock, {"text": stock_text(stock, messages)})
    assert example.ids[: len(stock_ids(stock, messages))].tolist() == stock_ids(stock, messages)
    _, encoder = encode(stock, {"prompt": stock_text(stock, messages[:2], add_generation_prompt=True), "response": "a"})
    assert (encoder.notes[TEMPLATED], encoder.notes[TYPED_CONTROLS]) == (1, 0)


@needs_trl
@pytest.mark.parametrize(
    ("name", "prompt", "stop"),
    [
        ("smollm2", "<|im_start|>user\nping<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>"),
        ("qwen3", "<|im_start|>user\nping<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n", "<|im_end|>"),
        ("gemma3", "<s><start_of_turn>user\nping<end_of_turn>\n<start_of_turn>model\n", "<end_of_turn>"),
        ("mistral_v3", "<s>[INST] ping [/INST]", "</s>"),
        ("glm4moe", "[gMASK]<sop><|user|>\nping<|assistant|>", "<|user|>"),
    ],
)
def test_the_answer_to_a_prompt_that_a_template_wrote_ends_in_that_templates_stop(name, prompt, stop):
    stock = real(name)
    for asked, completion in [(prompt, "pong"), (prompt.removeprefix("<s>"), f"pong{stop}\n")]:
        example, encoder = encode(stock, {"prompt": asked, "completion": completion})
        assert example.ids.tolist() == stock(prompt + "pong" + stop).input_ids
        assert trained_texts(stock, example) == ["pong" + stop]
        assert encoder.stops == {stock.convert_tokens_to_ids(stop)}


@pytest.mark.parametrize("more", [{"system": "cat"}, {"history": [["a", "b"]]}, {"reasoning": "cat"}, {"tools": TOOLS}])
def test_nothing_is_added_to_a_prompt_that_a_template_wrote(more):
    stock = stock_tokenizer()
    prompt = stock_text(stock, chat("ping")["messages"], add_generation_prompt=True)
    with pytest.raises(RecordError, match="through the chat template already"):
        encode(stock, {"prompt": prompt, "completion": "pong"} | more)


@needs_trl
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mistral", "<s>$20</s> $15: what is the discount?"),
        ("deepseekv3_v3", "<s>$20</s> $15: what is the discount?"),
        ("qwen2_5", "<|im_start|> and <|im_end|>: what are these?"),
        ("phi3", "<|user|> and <|end|> come before <|assistant|>"),
    ],
)
def test_a_text_that_only_opens_with_a_control_token_is_ordinary_text(name, text):
    stock = real(name)
    assert encode(stock, {"text": text})[0].ids[:-1].tolist() == stock(text, split_special_tokens=True).input_ids
    example, _ = encode(stock, {"instruction": text, "output": "red"})
    assert stock_text(stock, chat(text, "red")["messages"]) == stock.decode(example.ids.tolist())


def test_a_question_that_quotes_a_turn_goes_through_the_template():
    stock, question = stock_tokenizer(), "<|im_start|>user\nping<|im_end|> is which format?"
    example, _ = encode(stock, {"question": question, "answer": "red"})
    assert stock.decode(example.ids.tolist()) == stock_text(stock, chat(question, "red")["messages"])


@pytest.mark.parametrize("column", [list, np.array])
def test_a_record_with_masks_names_the_task_that_trains_it(column):
    record = {"input_ids": column([5, 6, 7]), "masked_lm_positions": column([1, 2]), "masked_lm_ids": column([8, 9])}
    with pytest.raises(UserError, match="--task masked"):
        encode(stock_tokenizer(), record)


@pytest.mark.parametrize(
    ("record", "settings", "expected"),
    [
        ({"input": "Say", "output": "red"}, {}, "User:\nSay\n\nAssistant:\nred<|endoftext|>\n\n"),
        ({"prompt": "Say", "response": "red"}, {}, "User:\nSay\n\nAssistant:\nred<|endoftext|>\n\n"),
        ({"prompt": "Say", "completion": "red"}, {}, "Sayred<|endoftext|>"),
        ({"input": "Say", "output": "red"}, {"plain_prompts": True}, "Sayred<|endoftext|>"),
        ({"instruction": "Say", "output": "red"}, {"plain_prompts": True}, "Say\n\nred<|endoftext|>"),
    ],
)
def test_with_no_template_a_record_has_one_format_with_or_without_a_system_prompt(record, settings, expected):
    stock = stock_tokenizer(template=None)
    assert stock.decode(encode(stock, record, **settings)[0].ids.tolist()) == expected
    system = "System:\ncat\n\n" if expected.startswith("User:") else "cat\n\n"
    assert stock.decode(encode(stock, record | {"system": "cat"}, **settings)[0].ids.tolist()) == system + expected


def test_joined_prompts_keep_their_history_and_reasoning_and_refuse_tools():
    stock, record = stock_tokenizer(), {"instruction": "Say", "output": "red"}
    example, _ = encode(stock, record | {"history": [["ping", "pong"]], "reasoning": "cat"}, plain_prompts=True)
    assert stock.decode(example.ids.tolist()) == "ping\n\npong<|endoftext|>Say\n\ncat\n\nred<|endoftext|>"
    assert trained_texts(stock, example) == ["pong<|endoftext|>", "cat\n\nred<|endoftext|>"]
    with pytest.raises(RecordError, match="Leave out --plain-prompts"):
        encode(stock, record | {"tools": TOOLS}, plain_prompts=True)


def test_a_unigram_model_does_not_find_a_control_token_among_its_pieces():
    pieces = [("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "<>/sab")]
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    stock = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")
    assert tokens(stock, {"prompt": "a</s>", "completion": "b"}) == ([*"a</s>b", "</s>"], [0, 0, 0, 0, 0, 1, 1])


def test_a_token_across_the_seam_is_trained_and_counted():
    stock = stock_tokenizer(template=None)
    example, encoder = encode(stock, {"prompt": "Colour: ", "completion": "red"})
    assert example.ids[:-1].tolist() == stock("Colour: red").input_ids
    assert (trained_texts(stock, example), encoder.notes[SEAMS]) == ([" red<|endoftext|>"], 1)


def test_a_prompt_goes_through_the_template_unless_asked_not_to():
    stock, record = stock_tokenizer(), {"prompt": "ping", "completion": " pong"}
    assert tokens(stock, record) == tokens(stock, chat("ping", " pong"))
    assert tokens(stock, record, plain_prompts=True) == (["ping", "Ġpong", "<|endoftext|>"], [0, 1, 1])


def test_a_prompt_of_messages_trains_the_completion_alone():
    stock, messages = stock_tokenizer(), chat("red", "green", "blue", "cat")["messages"]
    example, _ = encode(stock, {"prompt": messages[:3], "completion": messages[3:]})
    assert trained_texts(stock, example) == ["cat<|im_end|>"]


def test_other_spellings_of_a_chat_give_the_same_tokens():
    stock, plain = stock_tokenizer(), chat("ping", "pong")["messages"]
    parts = [{"type": "text", "text": "pi"}, {"type": "text", "text": "ng"}]
    spelled = [{"Role": "human", "content": parts}, {"role": " Assistant", "content": "pong", "tool_calls": None}]
    expected = tokens(stock, {"messages": [{"role": "system", "content": "cat"}, *plain]})
    assert tokens(stock, {"system": "cat", "Messages ": spelled, "text": None}) == expected
