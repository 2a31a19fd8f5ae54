"""Write the small files that a guide trains on into the working folder. Nothing is downloaded."""

import json
import random
import sys
from http import HTTPStatus
from pathlib import Path
from pydoc_data.topics import topics

ENGLISH = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
ENGLISH += "eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety"
GERMAN = "ein zwei drei vier fünf sechs sieben acht neun zehn elf zwölf dreizehn vierzehn fünfzehn sechzehn siebzehn "
GERMAN += "achtzehn neunzehn zwanzig dreißig vierzig fünfzig sechzig siebzig achtzig neunzig"
NAMED = [*range(1, 20), *range(20, 100, 10)]


def reference():
    """The shorter pages of the language reference that comes with Python."""
    return [text.strip() for _, text in sorted(topics.items()) if len(text) < 2000]


def documents():
    return {"notes.jsonl": [json.dumps({"text": text}) for text in reference()]}


def chats():
    """The standard library's words for each HTTP status."""
    turns = [
        [
            {"role": "user", "content": f"What does HTTP {status.value} mean?"},
            {"role": "assistant", "content": f"{status.value} is {status.phrase}: {status.description.rstrip('.')}."},
        ]
        for status in HTTPStatus
        if status.description
    ]
    return {"chats.jsonl": [json.dumps({"messages": messages}) for messages in turns]}


def support():
    """The same chats behind one system prompt, which lists every status."""
    statuses = ", ".join(f"{status.value} {status.phrase}" for status in HTTPStatus)
    system = {"role": "system", "content": f"You answer questions on HTTP, in one sentence. Its statuses: {statuses}."}
    records = map(json.loads, chats()["chats.jsonl"])
    return {"support.jsonl": [json.dumps({"messages": [system, *record["messages"]]}) for record in records]}


def paragraphs():
    """A line for each paragraph of prose, and a blank line after each page."""
    pages = [[" ".join(part.split()) for part in page.split("\n\n") if part.endswith(".")] for page in reference()]
    return {"corpus.txt": [line for page in pages if page for line in (*page, "")]}


def spelt(number):
    """A number below 10,000, in English and in German."""
    english, german = (dict(zip(NAMED, words.split(), strict=True)) for words in (ENGLISH, GERMAN))
    large = [(number // 1000, "thousand", "tausend"), (number // 100 % 10, "hundred", "hundert")]
    parts = [(f"{english[count]} {ours}", german[count] + theirs) for count, ours, theirs in large if count]
    if (rest := number % 100) in english:
        parts.append((english[rest], german[rest] + "s" * (rest == 1)))
    elif rest:
        ones, tens = rest % 10, rest - rest % 10
        parts.append((f"{english[tens]} {english[ones]}", f"{german[ones]}und{german[tens]}"))
    return " ".join(part for part, _ in parts), "".join(part for _, part in parts)


def pairs():
    numbers = random.Random(0).sample(range(1, 10000), 5100)
    splits = {"train": numbers[100:], "dev": numbers[:50], "test": numbers[50:100]}
    return {
        f"{split}.{language}": [spelt(number)[side] for number in chosen]
        for split, chosen in splits.items()
        for side, language in enumerate(("en", "de"))
    }


KINDS = {kind.__name__: kind for kind in (documents, chats, support, paragraphs, pairs)}

if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in KINDS:
        sys.exit(f"usage: python sample_data.py {'|'.join(KINDS)}")
    for name, lines in KINDS[sys.argv[1]]().items():
        if Path(name).exists():
            sys.exit(f"{name} is there already, and is left as it is.")
        Path(name).write_text("".join(line + "\n" for line in lines), encoding="utf-8")
        print(f"{name}: {len(lines):,} lines")
