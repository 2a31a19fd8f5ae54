"""Tokenizers from one file, and new ones."""

import json
from pathlib import Path

import pytest
import sentencepiece
import transformers

from padless.encoding.tokenizer import load_tokenizer
from tests.support import CHATML, chat, documents, examples, jsonl, sentence, stock_tokenizer

TEXTS = ["red cat  runs\nunder the table", " Colour: ｂｌｕｅ é 東 ", "ping </s> pong <s>"]  # noqa: RUF001
ZEBRAS = " zebra zebras zebraic zebrafish zebrine zebra"


@pytest.fixture
def data():
    return jsonl("a.jsonl", [{"text": text} for text in TEXTS])


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize("llama_like", [False, True])
def test_a_sentencepiece_model_gives_sentencepieces_ids(prepare, data, kind, llama_like):
    settings = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*(sentence(20, seed) for seed in range(200)), *["< / s >"] * 50]),
        model_prefix="own",
        model_type=kind,
        vocab_size=50 + 256 * llama_like,
        hard_vocab_limit=False,
        minloglevel=2,
        **settings if llama_like else {},
    )
    own, ledger = sentencepiece.SentencePieceProcessor(model_file="own.model"), prepare(data, tokenizer="own.model")
    expected = [[*own.encode(text), own.eos_id()] for text in TEXTS]
    assert [ids for ids, _ in examples("store")] == expected
    assert ledger["unknown_tokens"] == sum(ids.count(own.unk_id()) for ids in expected)
    assert transformers.AutoTokenizer.from_pretrained("store/tokenizer")(TEXTS[0]).input_ids == own.encode(TEXTS[0])


@pytest.mark.parametrize("name", ["tokenizer.json", "mine.json"])
def test_a_tokenizer_json_serves_alone(prepare, data, name):
    stock = stock_tokenizer(["<s>", "</s>"], adds="<s> $A")
    stock.backend_tokenizer.save(name)
    prepare(data, tokenizer=name)
    assert examples("store")[0][0] == [*stock(TEXTS[0]).input_ids, 0]


@pytest.mark.parametrize(("flags", "first", "unknown"), [([], 1, 2), (["--lower-case"], 6, 1)])
def test_berts_vocab_txt_with_and_without_lower_casing(prepare, caplog, flags, first, unknown):
    entries = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "\u2028", "red", "cat", "##s"]
    Path("vocab.txt").write_bytes("\r\n".join([*entries, ""]).encode("utf-8-sig"))
    ledger = prepare(jsonl("a.jsonl", [{"text": "Red cats dog"}]), *flags, tokenizer="vocab.txt")
    assert examples("store")[0][0] == [2, first, 7, 8, 1, 3]
    assert (ledger["unknown_tokens"], ledger["unknown_share"]) == (unknown, unknown / 6)
    assert transformers.AutoTokenizer.from_pretrained("store/tokenizer")("Red").input_ids == [2, first, 3]
    assert ("Pass --lower-case" in caplog.text) == (not flags)


def test_lower_casing_is_set_on_a_wordpiece_folder_and_refused_elsewhere(prepare, data):
    vocabulary = {name: n for n, name in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red"])}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained("cased")
    assert "needs a WordPiece tokenizer" in prepare.fails(data, "--lower-case")
    prepare(jsonl("a.jsonl", [{"text": "RED"}]), "--lower-case", tokenizer="cased")
    assert (
        examples("store")[0][0]
        == transformers.AutoTokenizer.from_pretrained("store/tokenizer")("RED").input_ids
        == [2, 5, 3]
    )


@pytest.mark.parametrize("name", ["a.model", "a.json", "a.txt"])
def test_a_file_that_is_no_tokenizer_is_named(prepare, data, name):
    Path(name).write_text("red\n")
    assert prepare.fails(data, tokenizer=name).startswith(f"padless: {name}: ")


@pytest.mark.parametrize(("kind", "model"), [("bpe", "BPE"), ("wordpiece", "WordPiece"), ("unigram", "Unigram")])
def test_a_trained_tokenizer_is_a_stock_one_that_knows_the_datas_words(cli, prepare, kind, model):
    data = jsonl("a.jsonl", [*documents([30] * 50), *[chat(ZEBRAS, ZEBRAS)] * 50, {"text": None}])
    printed = cli(
        "tokenizer",
        "train",
        "--data",
        data,
        "--out",
        "new",
        "--kind",
        kind,
        "--vocab-size",
        400,
        "--special-tokens",
        "<turn>",
    )
    stock = transformers.AutoTokenizer.from_pretrained("new")
    assert "101 read = 100 used + 1 empty or skipped" in printed
    assert (json.loads(Path("new/tokenizer.json").read_bytes())["model"]["type"], len(stock) <= 400) == (model, True)
    assert len(stock.tokenize(" zebra<turn>")) == 2
    if kind != "wordpiece":
        assert [stock.decode(stock(text).input_ids) for text in TEXTS] == TEXTS
    assert prepare(data, tokenizer="new")["records_kept"] == 100


@pytest.mark.parametrize(
    ("records", "flags", "message"),
    [
        (documents([9]), ["--vocab-size", 10], "alone need 257"),
        (documents([9]), ["--vocab-size", 10, "--kind", "unigram"], "--vocab-size"),
        ([{"text": ""}], ["--kind", "unigram"], "holds no text"),
        ([{"text": "a"}, {"text": 1}], [], "a.jsonl:2: "),
    ],
)
def test_a_tokenizer_that_cannot_be_trained_says_why(cli, records, flags, message):
    assert message in cli.fails("tokenizer", "train", "--data", jsonl("a.jsonl", records), "--out", "new", *flags)
    assert not Path("new").exists()


def test_a_template_in_json_is_unwrapped_and_its_foreign_tokens_are_pointed_out(llama, caplog):
    template = CHATML.replace("<|im_start|>", "<|start_header_id|>")
    Path("chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert load_tokenizer(str(llama), chat_template="chat_template.json").template == template
    assert "writes <|start_header_id|>, which" in caplog.text
