"""Parallel text in each of its forms, and its vocabularies."""

import csv
import gzip
import json
from pathlib import Path

import pandas
import pytest
import transformers

import padless
from padless.config.options import ReadOptions
from padless.files import hub
from padless.tasks.translation import new_vocabulary, vocabularies
from padless.tasks.translation.encoder import Pair, PairShapes
from tests import support
from tests.support import jsonl, read_jsonl
from tests.translators import files, sentences

SIDES = [['"A cat', "It costs 5 €", "x </s> y"], ["Eine Katze", "Es kostet ﬁnf\u00a0€", "x y"]]


@pytest.fixture
def pairs(cli):
    """The ledger, and the stored examples as text."""

    def run(*flags, out="store"):
        ledger = cli.json("prepare", "--task", "translation", "--out", out, *flags)
        run.tokenizer = stock = transformers.AutoTokenizer.from_pretrained(f"{out}/tokenizer")
        run.shown = [json.loads(line) for line in cli("show", out, "--json").splitlines()]
        assert all(line["ids"][-1] == line["source_ids"][-1] == stock.eos_token_id for line in run.shown)
        assert ledger["tokens"] == sum(len(line["ids"] + line["source_ids"]) for line in run.shown)
        return ledger, [[stock.decode(line[side][:-1]) for line in run.shown] for side in ("source_ids", "ids")]

    run.fails = lambda *flags: cli.fails("prepare", "--task", "translation", "--out", "bad", *flags)
    return run


def test_every_form_gives_the_same_pairs(pairs):
    rows = list(zip(*SIDES, strict=True))
    files([side[:1] for side in SIDES], "one")
    for name, side in zip(("two.en.gz", "two.de.gz"), SIDES, strict=True):
        Path(name).write_bytes(gzip.compress("\r\n".join(side[1:]).encode("utf-8-sig")))
    Path("a.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in rows))
    Path("b.tsv").write_text("id\tde\ten\n" + "".join(f"7\t{target}\t{source}\n" for source, target in rows))
    pandas.DataFrame(rows, columns=["Source", "Target"]).to_csv("c.tsv", sep="\t", index=False)
    pandas.DataFrame(rows, columns=["src", "tgt"]).to_csv("d.tsv", sep="\t", index=False, quoting=csv.QUOTE_ALL)
    Path("e.tsv").write_text("text\ttranslated\n" + Path("a.tsv").read_text())
    pandas.DataFrame(rows).to_csv("f.tsv", sep="\t", index=False, header=False, quoting=csv.QUOTE_ALL)
    languages = ("--source-lang", "en", "--target-lang", "de")
    for number, flags in enumerate(
        [
            files(SIDES),
            ("--source", "one.en", "two.en.gz", "--target", "one.de", "two.de.gz"),
            *(("--data", f"{name}.tsv") for name in "acdf"),
            ("--data", "b.tsv", *languages),
            ("--data", "e.tsv", "--prompt-field", "text", "--answer-field", "translated"),
            ("--data", jsonl("a.jsonl", [{"translation": {"en": s, "de": t}} for s, t in rows])),
            ("--data", jsonl("b.jsonl", [{"translation": {"de": t, "fr": "", "en": s}} for s, t in rows]), *languages),
        ]
    ):
        ledger, texts = pairs(*flags, out=f"store{number}")
        assert (texts, ledger["unknown_tokens"]) == (SIDES, 0), flags


@pytest.mark.parametrize("flags", [("--vocab-size", 60), ("--vocab-size", 60, "--separate-vocabs"), ()])
def test_a_character_outside_the_sample_is_kept_and_ids_are_the_stock_tokenizers(pairs, monkeypatch, flags):
    monkeypatch.setattr(new_vocabulary, "SAMPLE_PAIRS", 20)
    sides = [[*side, rare] for side, rare in zip(sentences([4] * 400), ("ķ\tq", "東"), strict=True)]
    assert pairs(*files(sides), *flags)[1] == sides
    stock = pairs.tokenizer(sides[0], text_target=sides[1])
    assert [(line["source_ids"], line["ids"]) for line in pairs.shown] == list(
        zip(stock.input_ids, stock.labels, strict=True)
    )
    assert pairs.tokenizer.pad_token_id == len(pairs.tokenizer) - 1 < (120 if len(flags) > 2 else 60 if flags else 999)


@pytest.mark.parametrize("flags", [(">>de<<",), ("into German:",), ("<2de>", "--pretokenized")])
def test_a_prefix_is_in_a_new_vocabulary(pairs, flags):
    _, (sources, _) = pairs(*files(sentences([2])), "--source-prefix", *flags)
    assert sources[0].replace(" ", "") == (flags[0] + sentences([2])[0][0]).replace(" ", "")


@pytest.mark.parametrize("fields", [("source", "target"), ("word", "wort")])
@pytest.mark.parametrize("flag", ["--templates", "--transform"])
def test_a_new_vocabulary_is_of_the_rewritten_records_and_follows_an_edit(pairs, fields, flag):
    data = jsonl("a.jsonl", [dict(zip(fields, ("cat", "Katze"), strict=True))])
    for mark in "§¶":
        template = {"prompt": f"{mark} {{{fields[0]}}}", "answer": f"{{{fields[1]}}}!"}
        made = f"dict(source={mark!a} + ' ' + data[{fields[0]!r}], target=data[{fields[1]!r}] + '!')"
        Path("own.py").write_text(f"def transform(data, num_sample, rng): return {made}")
        rewrite = json.dumps(template) if flag == "--templates" else "own.py"
        ledger, texts = pairs("--data", data, flag, rewrite, "--vocab-size", 60, out=f"store{ord(mark)}")
        assert (texts, ledger["unknown_tokens"]) == ([[f"{mark} cat"], ["Katze!"]], 0)


@pytest.mark.parametrize("sides", [[["a", "b", "", " "], ["A", "B"]], [["a", "b"], ["A", "B", ""]]])
def test_blank_lines_at_the_end_of_one_file_are_passed_over(pairs, sides):
    assert pairs(*files(sides), "--pretokenized")[1] == [["a", "b"], ["A", "B"]]


def test_quoted_speech_among_plain_lines_keeps_its_quotes(pairs):
    Path("a.tsv").write_text('"Go."\t"Geh."\nNo.\tNein.\n')
    assert pairs("--data", "a.tsv", "--pretokenized")[1] == [['"Go."', "No."], ['"Geh."', "Nein."]]


def test_a_field_named_translation_makes_no_pairs_for_another_task():
    Path("a.tsv").write_text("id\ttranslation\tnote\n1\tone cat\tx\n")
    assert support.texts(support.stored("a.tsv", text_field="translation")) == ["one cat"]


def test_pairs_are_dropped_together_and_counted(pairs):
    ledger, texts = pairs(*files([["a", "", "c", "d d d d"], ["A", "B", "", "D"]]), "--pretokenized", "--max-ratio", 3)
    assert (texts, ledger["records_dropped"]) == ([["a"], ["A"]], {"empty": 2, "past the length ratio": 1})
    assert [(line["file"], line["line"]) for line in read_jsonl("store/dropped.jsonl")] == [
        ("a.en", n) for n in (2, 3, 4)
    ]


@pytest.mark.parametrize(
    ("name", "content", "ids"),
    [
        (None, None, [2, 2, 3, 1, 0]),
        ("v.yml", '</s>: 0\n<unk>: 1\nc: 2\n"no": 3\nnull: 4\n', [3, 3, 1, 4, 0]),
        ("v.txt", "</s>\n<unk>\nb@@\nno\n", [3, 3, 2, 1, 0]),
        ("v.json", '{"<pad>": 0, "<unk>": 1, "<s>": 2, "</s>": 3, "no": 4, "null": 5}', [4, 4, 1, 5, 3]),
    ],
)
def test_word_vocabularies_keep_their_ids(pairs, name, content, ids):
    flags = ("--vocab-size", 5) if name is None else Path(name).write_text(content) and ("--vocabs", name)
    pairs(*files([["no no b@@ null"], ["no b@@"]]), "--pretokenized", *flags)
    assert (pairs.shown[0]["source_ids"], pairs.tokenizer.pad_token_id) == (ids, len(pairs.tokenizer) - 1)


def test_bad_input_is_named(pairs, cli, llama):
    assert "a.en has 3 lines, and a.de has 5" in pairs.fails(*files([["a"] * 3, ["b"] * 5]))
    assert "a.en has 4 lines, and a.de has 3" in pairs.fails(*files([["a"] * 4, ["b"] * 3]))
    assert "a.en has 2 lines, and a.de has 3" in pairs.fails(*files([["a", "b"], ["A", "", "B"]]))
    Path("v.yml").write_text("a: 0\n<unk>: 1\n")
    assert "v.yml: lacks the special token </s>" in pairs.fails(*files(SIDES), "--pretokenized", "--vocabs", "v.yml")
    assert "single characters alone need" in pairs.fails(*files(SIDES), "--vocab-size", 9)
    assert "--source needs --target" in pairs.fails("--source", "a.en")
    assert "a.en:1: this line has 0 tabs" in pairs.fails("--data", "a.en")
    assert "give --task translation" in cli.fails(
        "prepare", *files(SIDES), "--task", "causal", "--tokenizer", llama, "--out", "bad"
    )
    both = jsonl("a.jsonl", [{"translation": {"en": "a", "de": "b"}}, {"translation": {"de": "b", "en": "a"}}])
    assert "Choose with --source-lang" in pairs.fails("--data", both)
    Path("a.de").write_bytes(b"a\n\xe4\nc\n")
    assert "a.de:2: the byte 0xe4" in pairs.fails("--source", "a.en", "--target", "a.de")


@pytest.mark.parametrize(
    ("code", "keys", "expected"),
    [
        ("est_Latn", ["es", "et"], "et"),
        ("est_Latn", ["es"], None),
        ("spa_Latn", ["sp", "es"], "es"),
        ("jpn_Jpan", ["ja", "ko"], "ja"),
        ("arb_Arab", ["ar", "ary"], "ar"),
        ("de_DE", ["d", "de"], "de"),
        ("de", ["deu_Latn", "den"], "deu_Latn"),
        ("zho_Hant", ["zh_CN", "zh_TW"], "zh_TW"),
        ("pt", ["pt_BR", "pt_PT"], None),
        ("pt_BR", ["pt_PT"], None),
        ("Deutsch", ["de", "deutsch"], "deutsch"),
        ("en_GB", ["fr"], None),
        ("nob_Latn", ["nn", "no"], "no"),
        ("nno_Latn", ["no"], None),
        ("fra_Latn", ["French", "Frisian"], "French"),
    ],
)
def test_a_language_code_finds_the_key_of_its_own_language_or_is_refused(code, keys, expected):
    shapes = PairShapes(ReadOptions(source_lang="eng_Latn", target_lang=code))
    record = {"translation": {key: f"in {key}" for key in ["en", *keys]}}
    if expected:
        assert shapes.recognise(record) == Pair("in en", f"in {expected}")
    else:
        with pytest.raises(padless.UserError, match="Choose two with --source-lang"):
            shapes.recognise(record)


def t5():
    entries = ["<pad>", "</s>", "<unk>", "▁", "▁red", "▁cat", *"adeirstx_01>/", "<extra_id_1>", "<extra_id_0>"]
    return transformers.T5Tokenizer(vocab=[(entry, -1.0) for entry in entries], extra_ids=2)


def marian():
    model = vocabularies.learn_pieces(["red cat"], set("red cat</s>"), 40)
    hub.write_files(Path("marian"), vocabularies.of_pieces(model, model))
    stock = transformers.AutoTokenizer.from_pretrained("marian")
    stock.add_tokens(["<extra_id_0>", "<extra_id_1>"])
    return stock


@pytest.mark.parametrize("make", [t5, marian])
def test_added_tokens_in_a_pair_are_tokens_and_an_end_token_is_text_unless_asked(pairs, make):
    (stock := make()).save_pretrained("own")
    sides = [["red <extra_id_0> cat", "red</s>"], ["<extra_id_0> cat<extra_id_1>", "cat </s> red"]]
    expected = stock(sides[0], text_target=sides[1])
    ledger, _ = pairs(*files(sides), "--tokenizer", "own")
    assert [pairs.shown[0]["source_ids"], pairs.shown[0]["ids"]] == [expected.input_ids[0], expected.labels[0]]
    assert (pairs.shown[1]["ids"].count(stock.eos_token_id), ledger["notes"]) == (1, {"control tokens kept as text": 2})
    pairs(*files(sides), "--tokenizer", "own", "--parse-control-tokens", out="parsed")
    assert [pairs.shown[1]["source_ids"], pairs.shown[1]["ids"]] == [stock("red").input_ids, expected.labels[1]]
