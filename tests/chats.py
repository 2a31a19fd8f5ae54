"""Real chat templates, read from the `trl` package, and what stock transformers serves a model under each."""

import importlib.util
import re
from datetime import datetime
from functools import cache
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.support import stock_tokenizer

TRL = importlib.util.find_spec("trl")
FOLDER = Path(TRL.origin).parent / "chat_templates" if TRL else None
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if "training" not in file.stem) if TRL else []
needs_trl = pytest.mark.skipif(not TRL, reason="trl, which holds the templates, is not installed")

_SPECIAL = re.compile(
    r"<\|[\w-]+\|>|<\|\w+>|<\w+\|>|<\uff5c[^\uff5c]+\uff5c>|\[/?[A-Z_]{4,}\]|</?(?:assistant|user)>|<\w+_of_\w+>"
)
_ADDED = ("<think>", "</think>", "<tool_call>", "</tool_call>")

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer", "description": "How many."}}}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": PARAMETERS}}]


@cache
def real(name):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    roles = [f"<|{role}|>" for role in ("user", "assistant", "system")]
    special = ["<s>", *roles, *_SPECIAL.findall(template), "</s>"]
    return stock_tokenizer(special, _ADDED, template=template, bos_token="<s>")


def user(content, **others):
    return {"role": "user", "content": content, **others}


def assistant(content, reasoning=None, **others):
    thought = {"reasoning_content": reasoning} if reasoning else {}
    return {"role": "assistant", "content": content, **thought, **others}


def call(reasoning=None, count=1):
    function = {"name": "look", "arguments": {"n": 3}}
    calls = [{"id": f"abcdefgh{number}", "type": "function", "function": function} for number in range(count)]
    return assistant("", reasoning, tool_calls=calls)


def result(content="RESULT"):
    return {"role": "tool", "content": content, "tool_call_id": "abcdefgh0"}


def stock_text(stock, messages, **others):
    with mock.patch("transformers.utils.chat_template_utils.datetime", **{"now.return_value": datetime(2026, 1, 1)}):
        return stock.apply_chat_template(messages, tokenize=False, **others)


def stock_ids(stock, messages, **others):
    return stock(stock_text(stock, messages, **others), add_special_tokens=False).input_ids


def turns_of(example):
    """For each run of targets, the ids that it reads and its own."""
    turns = []
    for start, end in pairwise([0, *example.breaks, len(example.ids)]):
        ids = example.ids[start:end].tolist()
        edges = np.flatnonzero(np.diff(example.trained[start:end], prepend=False, append=False))
        turns += [(ids[:first], ids[first:last]) for first, last in edges.reshape(-1, 2)]
    return turns


def check_is_served(stock, example, messages, **others):
    """Each answer is trained once, after exactly its serving prompt, to a stop, in as few sequences as will do."""
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    turns = turns_of(example)
    assert len(turns) == len(places)
    messages = list(messages)
    for place, (context, targets) in zip(places, turns, strict=True):
        prompt = stock_text(stock, messages[:place], add_generation_prompt=True, **others)
        assert context == stock(prompt, add_special_tokens=False).input_ids
        assert targets[-1] in stock.all_special_ids or stock.added_tokens_decoder[targets[-1]].special
        written = stock.decode(targets[:-1])
        reasoning = messages[place].get("reasoning_content", "").strip()
        if not prompt.rstrip().endswith(("</think>", "<channel|>")):
            assert reasoning in written
        as_last = stock_text(stock, messages[: place + 1], **others)
        if as_last.startswith(prompt) and reasoning in as_last[len(prompt) :]:
            assert as_last.startswith(prompt + written)
        if "tool_calls" in messages[place]:
            assert all(each["function"]["name"] in written for each in messages[place]["tool_calls"])
        else:
            assert messages[place]["content"].strip() in written
        if written.lstrip().startswith("<think>") and "think>" not in stock.chat_template:
            # Nothing parts the reasoning from this answer, so a client sends it back in the content.
            content = f"<think>\n{reasoning}\n</think>\n\n{messages[place]['content']}".rstrip()
            messages[place] = messages[place] | {"content": content}
    served = [context + targets for context, targets in turns]
    assert len(example.breaks) == sum(later[: len(earlier)] != earlier for earlier, later in pairwise(served))
