"""The quick ways to a text's ids against one plain call of the tokenizer."""

import json
import random
from functools import cache
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from padless.data.encoding import tokenizing, words

SPACES = [chr(code) for code in range(0x3001) if chr(code).isspace()]
BITS = [
    *SPACES,
    *[" "] * 20,
    "\n",
    "\n",
    "red",
    "Cat",
    "'s",
    "'",
    "1",
    "2345",
    ".",
    "/",
    "\u0301",
    "é",
    "東",
    "😀",
    "Σ",
    "\0",
    "<b>",
]


def noise(seed, size=40):
    return "".join(random.Random(seed).choices(BITS, k=seed % size))


def split(pattern):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level])


GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
BY_WORDS = {
    "gpt2": (None, GPT2, models.BPE),
    "prefixed": (normalizers.Lowercase(), pre_tokenizers.ByteLevel(add_prefix_space=True), models.BPE),
    "digits": (None, pre_tokenizers.Sequence([pre_tokenizers.Digits(True), GPT2]), models.BPE),
    "llama3": (None, split(TikTokenConverter().pattern), models.BPE),
    "qwen": (normalizers.NFC(), split(PRETOKENIZE_REGEX), models.BPE),
    "bert": (normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer(), models.WordPiece),
}
WHOLE = {
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None, models.BPE),
    "t5": (normalizers.NFKC(), pre_tokenizers.Metaspace(), models.Unigram),
    "across words": (None, split(r"[^\n]+|\s+"), models.BPE),
    "stripped": (normalizers.Strip(), GPT2, models.BPE),
}


@cache
def trained(name):
    normalizer, pre_tokenizer, model = (BY_WORDS | WHOLE)[name]
    backend = Tokenizer(model())
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    settings = {"vocab_size": 500, "special_tokens": ["[UNK]"], "show_progress": False}
    trainer = {
        models.BPE: trainers.BpeTrainer(**settings),
        models.WordPiece: trainers.WordPieceTrainer(**settings),
        models.Unigram: trainers.UnigramTrainer(unk_token="[UNK]", **settings),
    }[model]
    backend.train_from_iterator([*map(noise, range(2000)), *["a" * 32 + " 0123456789"] * 99], trainer)
    backend.add_tokens([AddedToken("<b>", lstrip=True), *["   "] * (name not in ("bert", "stripped"))])
    return backend.to_str()


def differences(state, texts):
    backend = Tokenizer.from_str(state)
    tokenize = tokenizing.Tokenize(backend, json.loads(state))
    found = [ids.tolist() for first in range(0, len(texts), 50) for ids in tokenize.ids(texts[first : first + 50])]
    return [text for text, ids in zip(texts, found, strict=True) if ids != backend.encode(text).ids]


@pytest.mark.parametrize("name", BY_WORDS | WHOLE)
def test_ids_equal_the_tokenizers_own_while_words_come_and_go(name, monkeypatch):
    monkeypatch.setattr(words, "REMEMBERED_BYTES", 3000)
    monkeypatch.setattr(words, "_PART", 25)
    assert words.reads_words_alone(json.loads(trained(name))) == (name in BY_WORDS)
    assert differences(trained(name), [noise(seed) for seed in range(5000, 6500)]) == []


@pytest.mark.parametrize("name", ["llama2", "across words"])
def test_control_going_by_words_is_wrong_for_other_tokenizers(name, monkeypatch):
    monkeypatch.setattr(tokenizing, "reads_words_alone", lambda state: True)
    assert differences(trained(name), [noise(seed) for seed in range(500)])


@pytest.mark.parametrize("token", [AddedToken("red", rstrip=True), AddedToken("red Cat")])
def test_an_added_token_that_reaches_into_the_next_word_is_found(token):
    backend = Tokenizer.from_str(trained("gpt2"))
    backend.add_tokens([token])
    assert differences(backend.to_str(), ["a red Cat", "red  ."]) == []


LONG = {
    "noise": "".join(noise(seed) for seed in range(400)),
    "one letter": "x." + "a" * 9001 + " red",
    "digits": "red " + "0123456789" * 900,
    "spaces": "red" + " " * 9000 + "Cat",
    "line breaks that belong to a word": "red!" + "\n" * 9000 + " \n Cat",
    "two runs": "a" * 4100 + "1" * 4100 + "2345",
    "no spaces": "東é." * 3000,
}


@pytest.mark.parametrize("name", BY_WORDS | WHOLE)
@pytest.mark.parametrize("text", LONG)
def test_a_long_text_in_windows_has_the_tokens_and_offsets_of_one_call(name, text, monkeypatch):
    monkeypatch.setattr(tokenizing, "WINDOW", 1001)
    monkeypatch.setattr(tokenizing, "OVERLAP", 256)
    backend = Tokenizer.from_str(trained(name))
    whole = backend.encode(LONG[text])
    (found,) = tokenizing.Tokenize(backend, json.loads(trained(name))).tokens([LONG[text]])
    assert found.tolist() == [[number, *offsets] for number, offsets in zip(whole.ids, whole.offsets, strict=True)]
    assert differences(trained(name), ["red", LONG[text], ""]) == []


@pytest.mark.parametrize("name", ["gpt2", "prefixed", "llama3", "llama2"])
@pytest.mark.parametrize("text", ["one letter", "digits", "spaces"])
def test_bpe_is_never_given_a_long_run_whole(name, text, monkeypatch):
    """It would take over 100 bytes for each character."""
    monkeypatch.setattr(tokenizing, "WINDOW", 1001)
    monkeypatch.setattr(tokenizing, "OVERLAP", 512)
    backend, given = Tokenizer.from_str(trained(name)), []

    def encode_batch(texts, **options):
        given.extend(texts)
        return backend.encode_batch(texts, **options)

    tokenize = tokenizing.Tokenize(SimpleNamespace(encode_batch=encode_batch), json.loads(trained(name)))
    assert tokenize.tokens([LONG[text]])[0][:, 0].tolist() == backend.encode(LONG[text]).ids
    assert max(map(len, given)) < 1600
