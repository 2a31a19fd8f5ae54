"""Masks and pairs, and standing test 4 for them: every token is planned once in each epoch."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import transformers

import padless
from padless.tasks.masked import splitter as masked
from tests.encoders import CLS, MASK, SEP, TOKENS, articles, masked_store, save_tokenizer, sequences_of
from tests.support import jsonl


def epoch(loader):
    """Each sequence as its ids, the ids that they stand for, which are targets, its types and the pair's label."""
    found = (sequence for step in loader for sequence in sequences_of(step))
    return [
        (ids.tolist(), ids.where(labels < 0, labels).tolist(), (labels >= 0).tolist(), types.tolist(), pair)
        for ids, labels, types, pair in found
    ]


@pytest.fixture
def counted():
    """Documents whose ids count up, with a gap between two documents and a line end after every multiple of 5."""
    vocabulary = {token: n for n, token in enumerate([*TOKENS[:5], *map(str, range(5, 9999))])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("numbers")
    sizes = np.random.default_rng(0).integers(1, 90, 99)
    documents = [range(100 * n + 6, 100 * n + 6 + size) for n, size in enumerate(sizes)]
    texts = ["".join(f"{number}{' ' if number % 5 else chr(10)}" for number in document) for document in documents]
    Path("a.txt").write_text("\n\n".join(texts))
    store = padless.prepare("a.txt", tokenizer="numbers", out="store", task="masked")
    return store, [number for document in documents for number in document]


def planned(store, **options):
    loader = padless.Loader(store, max_length=23, step_tokens=500, **options)
    return [sorted(n for _, ids, *_ in epoch(loader) for n in ids if n > MASK) for _ in range(2)]


@pytest.mark.parametrize("pairs", [False, True])
def test_every_token_is_planned_once_in_each_epoch(counted, pairs):
    assert planned(counted[0], next_sentence=pairs) == [counted[1]] * 2


def test_control_second_parts_drawn_at_random_repeat_some_and_lose_others(counted, monkeypatch):
    def drawn(*arguments):
        firsts, seconds = make_pairs(*arguments)
        return firsts, seconds[np.random.default_rng(0).integers(len(seconds), size=len(seconds))]

    make_pairs = masked.make_pairs
    monkeypatch.setattr(masked, "make_pairs", drawn)
    assert planned(counted[0], next_sentence=True)[0] != counted[1]


def test_a_pair_is_labelled_by_whether_its_second_part_follows(counted):
    labels = []
    for _, ids, _, types, label in epoch(padless.Loader(counted[0], max_length=23, next_sentence=True)):
        middle = ids.index(SEP)
        assert (ids[0], ids[-1], len(ids) <= 23) == (CLS, SEP, True)
        assert types == [0] * (middle + 1) + [1] * (len(ids) - middle - 1)
        if label is not None:
            last, following = ids[middle - 1], ids[middle + 1]
            assert following // 100 != last // 100 if label else following == last + 1
            assert last % 5 == 0 or middle < 6  # At a sentence's end, unless the stretch is one sentence.
            labels.append(int(label))
    assert np.mean(labels) == pytest.approx(0.5, abs=0.12)


def test_the_rate_the_cap_and_eighty_ten_ten(counted):
    loader, fates = padless.Loader(counted[0], max_length=60, mask_rate=0.3, max_predictions=12), Counter()
    for shown, ids, targets, *_ in (sequence for _ in range(10) for sequence in epoch(loader)):
        assert sum(targets) == min(12, max(1, round(0.3 * len(ids))))
        for seen, real in np.array([shown, ids]).T[targets]:
            assert real > MASK <= seen
            fates["mask" if seen == MASK else "same" if seen == real else "other"] += 1
    shares = [fates[name] / fates.total() for name in ("mask", "same", "other")]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.015)


def test_masks_follow_from_the_seed_the_epoch_and_the_example_alone(counted):
    def masks(number=0, **options):
        loaders = [padless.Loader(counted[0], max_length=23, rank=rank, world_size=2, **options) for rank in (0, 1)]
        for loader in loaders:
            loader.set_epoch(number)
        return sorted(sequence[0] for loader in loaders for sequence in epoch(loader))

    assert masks() == masks(step_tokens=900, micro_tokens=70, shuffle=False)
    assert masks(1) != masks() != masks(seed=1)


def test_the_shortest_text_has_a_target_and_special_tokens_never_are():
    store = masked_store([{"text": "red"}, {"text": "zebra cat zebra [MASK]"}] * 20)
    for _, ids, targets, *_ in epoch(padless.Loader(store, mask_rate=0.01)):
        assert [TOKENS[number] for number in np.array(ids)[targets]] in (["red"], ["cat"])


def test_whole_words_are_masked_together():
    loader, lengths = padless.Loader(masked_store(articles([9] * 30)), whole_word=True), set()
    for _, ids, targets, *_ in epoch(loader):
        inner = [place for place, number in enumerate(ids) if TOKENS[number].startswith("##")]
        assert all(targets[place] == targets[place - 1] for place in inner)
        assert 1 <= sum(targets) <= round(0.15 * len(ids))
        lengths |= {targets[place] for place in inner}
    assert lengths == {False, True}


@pytest.mark.parametrize(
    ("segmenter", "text", "words"),
    [
        ("jieba", "我们喜欢学习中文", {"我们", "喜欢", "学习", "中文"}),
        ("spaces", "我 们喜欢 学习中文", {"我"}),
        ("spaces", "我们喜 欢学习中文", {"我们喜", "欢学习中文"}),
        ("characters", "我们喜欢", set("我们喜欢")),
    ],
)
def test_chinese_words(segmenter, text, words):
    store = masked_store([{"text": text}] * 60, segmenter=segmenter)
    sequences = epoch(padless.Loader(store, whole_word=True, mask_rate=0.01))
    assert {"".join(TOKENS[n] for n in np.array(ids)[targets]) for _, ids, targets, *_ in sequences} == words


@pytest.mark.parametrize(
    ("text", "options", "firsts"),
    [
        ("red cat. Colour runs.", {}, {"red cat ."}),
        ("red cat. dog runs. Colour\nping", {"sentences": "lines"}, {"red cat . dog runs . Colour"}),
        ("我们学习。喜欢中文。中文", {}, {"我 们 学 习 。", "我 们 学 习 。 喜 欢 中 文 。"}),
    ],
)
def test_documents_are_split_into_sentences(text, options, firsts):
    data = jsonl("a.jsonl", [{"text": text}] * 30)
    store = padless.prepare(data, tokenizer=save_tokenizer("words"), out="store", task="masked", **options)
    sequences = epoch(padless.Loader(store, next_sentence=True))
    assert {" ".join(TOKENS[n] for n in ids[1 : ids.index(SEP)]) for _, ids, *_ in sequences} == firsts


def test_the_draws_never_change():
    """A change here gives every stored run other masks and pairs when it resumes."""
    loader = padless.Loader(masked_store(articles([1, 2, 1, 1])), next_sentence=True, seed=7, shuffle=False)
    assert [(shown, int(pair)) for shown, *_, pair in epoch(loader)] == [
        ([2, 17, 20, 21, 5, 19, 13, 3, 4, 4, 11, 19, 18, 3], 0),
        ([2, 10, 13, 9, 4, 4, 3, 13, 9, 16, 18, 3], 0),
        ([2, 12, 10, 20, 21, 10, 3, 4, 3], 0),
        ([2, 12, 19, 5, 6, 20, 4, 19, 3, 18, 3], 0),
    ]
