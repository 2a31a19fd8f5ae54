"""Translations, and their scores."""

import pytest
import sacrebleu
import torch

from padless.tasks.translation.scores import corpus_scores
from padless.tasks.translation.sides import joined
from tests.translators import TOKENS, files, load_translator, save_translator, sentences, tiny_translator


@pytest.mark.parametrize(
    ("tokenize", "reference", "text"),
    [
        ("char", "今日は天気がとても良いですね。", "今日は天気がとても悪いですね。"),
        ("char", "วันนี้อากาศดีมากเลยนะ", "วันนี้อากาศดีมากเลยน"),
        ("zh", "我用 Python 写了一个很小的程序。", "我用 Python 写了一个很大的程序。"),
        ("13a", "The city of 東京 is large and very old.", "The city of 東京 is large and very new."),
        ("13a", "आज का मौसम बहुत अच्छा है", "आज का मौसम बहुत अच्छा था"),
    ],
)
def test_bleu_splits_text_as_suits_the_references_script(tokenize, reference, text):
    expected = sacrebleu.corpus_bleu([text], [[reference]], tokenize=tokenize).score
    scores = corpus_scores(["bleu"], [text], [reference])
    assert scores["bleu"] == pytest.approx(expected)
    assert expected > 50
    assert f"eff:no|tok:{tokenize}|" in scores["signatures"]["bleu"]


def test_bleu_tells_right_from_wrong_where_no_reference_has_four_words():
    assert corpus_scores(["bleu"], ["eins", "zwei", "drei", "fünf"], ["eins", "zwei", "drei", "vier"])[
        "bleu"
    ] == pytest.approx(75)


@pytest.mark.parametrize(
    "pieces",
    [
        "der Leucht@@ turm ## 2",
        "der Leucht ￭turm ## 2",
        "der Leucht￭ turm ## 2",
        "der Leucht ￭ turm ## 2",
        "der Leucht ##turm ## 2",
        "▁der ▁Leucht turm ▁## ▁2",
        "der</w> Leucht turm</w> ##</w> 2</w>",
    ],
)
def test_pieces_are_joined_however_their_seams_are_marked(pieces):
    assert joined(pieces) == "der Leuchtturm ## 2"


def test_a_short_source_gets_its_whole_long_translation_in_any_batch(cli, caplog):
    model = tiny_translator(init_std=0.05, d_model=32, encoder_layers=1, decoder_layers=1, dropout=0).train()
    long = torch.tensor([[*range(2, 19), 0]])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(40):
        model(input_ids=torch.tensor([[2, 0]]), labels=long).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(save_translator("start"))
    files([["red"], []], "alone")
    files([["red", "cat " * 9], []], "both")
    expected = " ".join(TOKENS[2:19])
    assert cli("translate", "--model", "start", "alone.en") == expected + "\n"
    assert "is cut" not in caplog.text
    assert cli("translate", "--model", "start", "both.en").splitlines()[0] == expected
    cut = cli("translate", "--model", "start", "both.en", "--length-factor", 3).splitlines()[0]
    assert cut == " ".join(TOKENS[2:12])
    assert "both.en:1: its translation is cut" in caplog.text


def test_each_line_is_translated_as_the_stock_model_does_it_alone(cli):
    model = load_translator(save_translator("start"))
    sides = sentences([1, 7, 3, 3])
    files(sides)
    found = cli("translate", "--model", "start", "a.en", "--length-factor", 1).splitlines()
    for line, translation in zip(sides[0], found, strict=True):
        ids = [*map(TOKENS.index, line.split()), 0]
        written = model.generate(
            torch.tensor([ids]), num_beams=4, max_length=len(ids) + 5, bad_words_ids=[[len(TOKENS)]]
        )
        assert translation == joined(" ".join(TOKENS[number] for number in written[0, 1:] if number))


def test_a_language_that_the_model_cannot_be_told_is_refused(cli):
    files(sentences([1]))
    assert "has no language codes" in cli.fails(
        "translate", "--model", save_translator("start"), "a.en", "--target-lang", "fr"
    )
