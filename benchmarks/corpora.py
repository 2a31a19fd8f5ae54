"""The records that are raced on: real ones, and random ids of the same shape that need no download."""

import csv
import gzip
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks import data

HELD_OUT_RECORDS = 6
SYSTEM_TOKENS = 500
TRACE_CALLS = 30
SHORT_MESSAGE = 190  # Characters. A trace of such messages fits in one step of 32,768 tokens.
ANSWERS_A_PROMPT = 8
LONG_PROMPT = range(4000, 5000)  # Characters, for about 1,200 tokens.
# Quantiles of Dolly's lengths under SmolLM2's tokenizer.
QUANTILES = (0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.998, 1)
TEXT_LENGTHS = (5, 21, 27, 41, 61, 81, 106, 142, 191, 260, 398, 572, 880, 1200, 2114, 8708)
PROMPT_LENGTHS = (1, 6, 7, 9, 11, 13, 16, 25, 64, 161, 278, 421, 665, 945, 1885, 8421)
ANSWER_LENGTHS = (1, 5, 10, 16, 24, 34, 46, 62, 83, 113, 177, 265, 424, 598, 1050, 5745)
TURN_TOKENS = 10  # What a chat template adds to a question and its answer.
TOOLS_TOKENS = 341  # What all chats of openai_tools.jsonl begin with, under Qwen2.5's template.
SENTENCE_TOKENS = 25  # The median. Lengths are log-normal, as in news.
HH_PROMPT_TOKENS = 114  # Medians that give HH's means, which are 148 and 47.
HH_ANSWER_TOKENS = 36
T5_PREFIX = "translate English to German: "


@dataclass(frozen=True)
class Corpus:
    title: str
    # From the tokens that are wanted and the size of the vocabulary. The last records are held out.
    records: Callable[[int, int], list[dict]]
    tokenizer: str | None = None  # On the Hub. With none, the records' words are numbers.
    template: str | None = None  # One of the chat templates that TRL ships, in place of the tokenizer's.
    tiny_step_tokens: int = 512  # In a rehearsal, whose steps must still hold several sequences,
    tiny_step_examples: int = 4  # and every class.

    def template_text(self) -> str:
        return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{self.template}.jinja").read_text()


def _dolly_count(tokens: int) -> int:
    return tokens // 120 + 100


def _documents(tokens: int, vocab_size: int) -> list[dict]:
    return data.dolly(chats=False)[: _dolly_count(tokens)]


def _chats(tokens: int, vocab_size: int) -> list[dict]:
    return data.dolly(chats=True)[: _dolly_count(tokens)]


def _tool_chats(tokens: int, vocab_size: int) -> list[dict]:
    return data.read("chat/openai_tools.jsonl")


def _chats_with_system_prompt(tokens: int, vocab_size: int) -> list[dict]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(data.SMOL_INSTRUCT)
    prose = " ".join(record["text"] for record in data.dolly(chats=False)[-20:])
    system = {"role": "system", "content": tokenizer.decode(tokenizer.encode(prose)[:SYSTEM_TOKENS])}
    return [{"messages": [system, *chat["messages"]]} for chat in _chats(tokens, vocab_size)]


def _logged_calls(tokens: int, vocab_size: int) -> list[dict]:
    """Return an API's log of traces, each of which is real chats of short messages, end to end."""
    chats = [record["messages"] for record in data.read("chat/mtbench101.jsonl.gz")]
    np.random.default_rng(0).shuffle(chats)
    short_chats = [chat for chat in chats if fmean(len(message["content"]) for message in chat) < SHORT_MESSAGE]
    messages = (message for chat in short_chats for message in chat)
    calls = []
    for count in (TRACE_CALLS, HELD_OUT_RECORDS):
        trace = list(islice(messages, 2 * count))
        for answer in range(1, len(trace), 2):
            choice = {"index": 0, "message": trace[answer], "finish_reason": "stop"}
            calls.append({"request": {"messages": trace[:answer]}, "response": {"choices": [choice]}})
    return calls


def _answered_prompts(tokens: int, vocab_size: int) -> list[dict]:
    """Return Dolly's long prompts, each with the answers of several other records."""
    chats = [record["messages"] for record in data.dolly(chats=True)]
    prompts = [prompt for prompt, _ in chats if len(prompt["content"]) in LONG_PROMPT]
    answers = (answer for _, answer in chats)
    counts = zip(prompts, (ANSWERS_A_PROMPT, ANSWERS_A_PROMPT, HELD_OUT_RECORDS), strict=False)
    return [{"messages": [prompt, next(answers)]} for prompt, count in counts for _ in range(count)]


def _reasoning_chats(tokens: int, vocab_size: int) -> list[dict]:
    records = data.read("chat/reasoning_tools.jsonl.gz")
    return [record for record in records if sum(message["role"] == "user" for message in record["messages"]) > 1]


def _pairs(name: str, tokens: int, vocab_size: int) -> list[dict]:
    records = data.read(name)
    np.random.default_rng(0).shuffle(records)
    return records[: _dolly_count(tokens)]


def _intents(tokens: int, vocab_size: int) -> list[dict]:
    """Return banking77's queries, each with the number of its class."""
    with gzip.open(data.FOLDER / "labelled/banking77.train.csv.gz", "rt", encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    classes = sorted({row["category"] for row in rows})
    np.random.default_rng(0).shuffle(rows)
    return [{"text": row["text"], "label": classes.index(row["category"])} for row in rows]


def _captions(tokens: int, vocab_size: int) -> list[dict]:
    """Return Multi30k's pairs, behind the prefix that T5 knows."""
    sides = [
        gzip.decompress((data.FOLDER / f"parallel/multi30k.train.{side}.gz").read_bytes()) for side in ("en", "de")
    ]
    pairs = list(zip(*(side.decode().splitlines() for side in sides), strict=True))
    np.random.default_rng(0).shuffle(pairs)
    return [{"source": T5_PREFIX + source, "target": target} for source, target in pairs[: tokens // 20]]


class _RandomText:
    """Words that are numbers, skewed as words are, so that there is something to learn and losses can be compared."""

    def __init__(self, vocab_size: int) -> None:
        self.random = np.random.default_rng(0)
        self._words = vocab_size - 5  # Any tokenizer has as many beside its special tokens.

    def words(self, count: float) -> str:
        numbers = self._words ** self.random.random(max(1, round(count)))
        return " ".join(map(str, numbers.astype(int)))

    def words_like(self, lengths_at_quantiles: tuple[int, ...], more: int = 0) -> str:
        return self.words(np.interp(self.random.random(), QUANTILES, lengths_at_quantiles) + more)


def _random_documents(tokens: int, vocab_size: int) -> list[dict]:
    text = _RandomText(vocab_size)
    return [{"text": text.words_like(TEXT_LENGTHS)} for _ in range(_dolly_count(tokens))]


def _random_tool_chats(tokens: int, vocab_size: int) -> list[dict]:
    text = _RandomText(vocab_size)
    tools = text.words(TOOLS_TOKENS)
    records = []
    for _ in range(tokens // TOOLS_TOKENS + 20):
        question = text.words(text.random.normal(20, 4))
        call = text.words(text.random.normal(37, 10))
        records.append({"prompt": f"{tools} {question} ", "completion": call})
    return records


def _random_chats_with_system_prompt(tokens: int, vocab_size: int) -> list[dict]:
    text = _RandomText(vocab_size)
    system = text.words(SYSTEM_TOKENS)
    records = []
    for _ in range(tokens // SYSTEM_TOKENS + 20):
        question = text.words_like(PROMPT_LENGTHS, TURN_TOKENS)
        records.append({"prompt": f"{system} {question} ", "completion": text.words_like(ANSWER_LENGTHS)})
    return records


def _random_preferences(tokens: int, vocab_size: int) -> list[dict]:
    text = _RandomText(vocab_size)

    def words(median: int) -> str:
        return text.words(min(4 * median, median * text.random.lognormal(0, 0.8)))

    count = tokens // HH_PROMPT_TOKENS + 20
    prompts = [words(HH_PROMPT_TOKENS) + " " for _ in range(count)]
    return [
        {"prompt": each, "chosen": words(HH_ANSWER_TOKENS), "rejected": words(HH_ANSWER_TOKENS)} for each in prompts
    ]


def _random_pairs(tokens: int, vocab_size: int) -> list[dict]:
    text = _RandomText(vocab_size)

    def sentence(length: float) -> str:
        return text.words(min(200, length * text.random.lognormal(0, 0.15)))

    lengths = SENTENCE_TOKENS * text.random.lognormal(0, 0.55, tokens // SENTENCE_TOKENS + 100)
    return [{"source": sentence(length), "target": sentence(length)} for length in lengths]


DOCUMENTS = Corpus("Dolly as documents", _documents, data.SMOL)
BERT_DOCUMENTS = Corpus("Dolly as documents", _documents, data.BERT)
CHATS = Corpus("Dolly as chats", _chats, data.SMOL_INSTRUCT)
TOOL_CHATS = Corpus("tool-calling chats", _tool_chats, data.SMOL_INSTRUCT, template="qwen2_5", tiny_step_tokens=1300)
SYSTEM_CHATS = Corpus(
    "Dolly behind one system prompt", _chats_with_system_prompt, data.SMOL_INSTRUCT, tiny_step_tokens=2048
)
LOGS = Corpus(f"the log of a trace of {TRACE_CALLS} calls", _logged_calls, data.SMOL_INSTRUCT)
ANSWERS = Corpus(
    "eight answers to each of two long prompts",
    _answered_prompts,
    data.SMOL_INSTRUCT,
    tiny_step_tokens=3000,
)
REASONING_CHATS = Corpus(
    "multi-turn reasoning chats", _reasoning_chats, data.SMOL_INSTRUCT, template="qwen3", tiny_step_tokens=2500
)
HH = Corpus("HH's harmlessness pairs", partial(_pairs, "preference/hh_harmless.jsonl.gz"), data.SMOL_INSTRUCT)
ULTRAFEEDBACK = Corpus(
    "UltraFeedback's pairs", partial(_pairs, "preference/ultrafeedback.train.jsonl.gz"), data.SMOL_INSTRUCT
)
INTENTS = Corpus("banking77's queries", _intents, data.BERT, tiny_step_examples=1000)
CAPTIONS = Corpus("Multi30k", _captions, data.T5)
RANDOM_PREFERENCES = Corpus("random ids shaped as HH's pairs", _random_preferences)
RANDOM_DOCUMENTS = Corpus("random ids with Dolly's lengths", _random_documents)
RANDOM_TOOL_CHATS = Corpus("random ids shaped as tool-calling chats", _random_tool_chats, tiny_step_tokens=1300)
RANDOM_SYSTEM_CHATS = Corpus(
    "random ids shaped as Dolly behind one system prompt", _random_chats_with_system_prompt, tiny_step_tokens=2048
)
RANDOM_PAIRS = Corpus("random ids with the lengths of news sentences", _random_pairs)
