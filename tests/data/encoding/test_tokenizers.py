"""Tokenizers from one file, and new ones."""

import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
import transformers
from tokenizers import pre_tokenizers

from padless.data.encoding.pipeline import note_forced_class
from padless.data.encoding.tokenizer import load_tokenizer
from padless.files import hub
from tests.support import CHATML, chat, documents, examples, jsonl, sentence, stock_tokenizer

TEXTS = ["red cat  runs\nunder the table", " Colour: ｂｌｕｅ é 東 ", "ping </s> pong <s>"]  # noqa: RUF001
STEPS = "Steps:\n\n1. Take 2024 Eggs"
BERT_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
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


@pytest.mark.parametrize(
    ("capitals", "flags", "first", "unknown"),
    [(["Blue"], [], 1, 2), (["Blue"], ["--lower-case"], 6, 1), ([], [], 6, 1)],
)
def test_berts_vocab_txt_lower_cases_if_asked_or_if_it_has_no_capitals(prepare, capitals, flags, first, unknown):
    entries = [*BERT_TOKENS, "\u2028", "red", "cat", "##s", *capitals]
    Path("vocab.txt").write_bytes("\r\n".join([*entries, ""]).encode("utf-8-sig"))
    ledger = prepare(jsonl("a.jsonl", [{"text": "Red cats dog"}]), *flags, tokenizer="vocab.txt")
    assert examples("store")[0][0] == [2, first, 7, 8, 1, 3]
    assert (ledger["unknown_tokens"], ledger["unknown_share"]) == (unknown, unknown / 6)
    assert transformers.AutoTokenizer.from_pretrained("store/tokenizer")("Red").input_ids == [2, first, 3]


def test_lower_casing_is_set_on_a_wordpiece_folder_and_refused_elsewhere(prepare, data):
    vocabulary = {name: n for n, name in enumerate([*BERT_TOKENS, "red"])}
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


def test_a_template_in_json_is_unwrapped_and_its_foreign_tokens_must_be_added(prepare, data, llama):
    template = CHATML.replace("<|im_start|>", "<|start_header_id|>")
    Path("chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert "Pass --add-tokens '<|start_header_id|>'." in prepare.fails(data, "--chat-template", "chat_template.json")
    tokenizer = load_tokenizer(str(llama), chat_template="chat_template.json", add_tokens=["<|start_header_id|>"])
    assert tokenizer.template == template


def trained(cli, texts, *flags):
    cli("tokenizer", "train", "--data", jsonl("a.jsonl", [{"text": text} for text in texts]), "--out", "new", *flags)
    return transformers.AutoTokenizer.from_pretrained("new")


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
@pytest.mark.parametrize(("flags", "expected"), [([], "कल कुल कूल été"), (["--strip-accents"], "कल कल कल ete")])
def test_lower_casing_keeps_marks_unless_asked(cli, kind, flags, expected):
    stock = trained(cli, ["कल कुल कूल Été"], "--kind", kind, "--lower-case", *flags)
    assert stock.decode(stock("कल कुल कूल Été").input_ids, skip_special_tokens=True) == expected


@pytest.mark.parametrize(("word", "capitals"), [("été", []), ("été", ["Red"]), ("ete", []), ("ete", ["Red"])])
def test_lower_casing_strips_marks_only_for_a_vocabulary_that_has_none(word, capitals):
    Path("vocab.txt").write_text("\n".join([*BERT_TOKENS, word, *capitals]), encoding="utf-8")
    hub.write_files(Path("saved"), load_tokenizer("vocab.txt", lower_case=True).files)
    assert transformers.AutoTokenizer.from_pretrained("saved").tokenize("Été") == [word]


def test_a_new_wordpiece_tokenizer_spells_a_long_run_without_spaces(cli, prepare):
    thai = "ภาษาไทยเป็นภาษาที่มีระดับเสียงของคำแน่นอน" * 9
    stock = trained(cli, [thai], "--kind", "wordpiece", "--vocab-size", 80)
    assert prepare("a.jsonl", "--task", "masked", tokenizer="new")["unknown_tokens"] == 0
    ((ids, _),) = examples("store")
    assert ids == stock(thai).input_ids
    assert stock.decode(ids[1:-1]).replace(" ", "") == thai
    assert stock("ภ", "ภ").token_type_ids == [0, 0, 0, 1, 1]


def test_a_masked_text_is_framed_once_and_one_of_unknown_words_is_dropped_as_such(prepare, bert):
    data = jsonl("a.jsonl", [{"text": "[CLS] red cat [SEP]"}, {"text": "ภาษา"}])
    ledger = prepare(data, "--task", "masked", "--parse-control-tokens", tokenizer=bert)
    assert examples("store")[0][0] == transformers.AutoTokenizer.from_pretrained(bert)("red cat").input_ids
    assert ledger["records_dropped"] == {"only unknown or special tokens": 1}


def splitting_digits(backend):
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), backend.pre_tokenizer]
    )


def adding_a_space(backend):
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)


def lower_casing(backend):
    backend.normalizer = tokenizers.normalizers.Lowercase()


def save_under_class(name, change):
    """A folder whose tokenizer.json has a step that its class lacks. Returns the ids that the file gives `STEPS`."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([STEPS] * 9, special_tokens=["<|endoftext|>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    change(backend)
    hub.write_files(Path("own"), {"tokenizer_config.json": json.dumps({"tokenizer_class": name}).encode()})
    backend.save("own/tokenizer.json")
    return backend.encode(STEPS).ids


@pytest.mark.parametrize(
    ("name", "change"),
    [("GPT2Tokenizer", splitting_digits), ("GPT2Tokenizer", adding_a_space), ("Qwen2Tokenizer", lower_casing)],
)
def test_the_ids_are_those_of_tokenizer_json_whatever_its_class_would_build(prepare, name, change):
    expected = save_under_class(name, change)
    rebuilt = transformers.AutoTokenizer.from_pretrained("own")
    assert rebuilt(STEPS).input_ids != expected
    prepare(jsonl("a.jsonl", [{"text": STEPS}]), tokenizer="own")
    saved = transformers.AutoTokenizer.from_pretrained("store/tokenizer")
    assert examples("store")[0][0][:-1] == saved(STEPS).input_ids == expected
    assert (saved.special_tokens_map, saved.get_vocab()) == (rebuilt.special_tokens_map, rebuilt.get_vocab())
    config = json.loads(Path("store/tokenizer/tokenizer_config.json").read_bytes())  # As transformers 4 needs it.
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config.get("add_prefix_space", False) == (change is adding_a_space)


def test_a_class_that_writes_language_codes_is_kept_and_follows_its_file():
    entries = ["<s>", "<pad>", "</s>", "<unk>", "▁red"]
    stock = transformers.MBartTokenizer(vocab=[(entry, -1.0) for entry in entries])
    lower_casing(stock.backend_tokenizer)
    stock.save_pretrained("own")
    assert transformers.AutoTokenizer.from_pretrained("own").tokenize("RED") != ["▁red"]
    loaded = load_tokenizer("own").hf_tokenizer
    loaded.src_lang = "de_DE"
    assert loaded("RED").tokens() == ["▁red", "</s>", "de_DE"]


def test_what_transformers_5_saved_gets_the_names_that_4_reads():
    stock_tokenizer(extra_special_tokens=["<|im_start|>"]).save_pretrained("own")
    hub.write_files(Path("saved"), load_tokenizer("own").files)
    config = json.loads(Path("saved/tokenizer_config.json").read_bytes())
    assert (config["tokenizer_class"], config["extra_special_tokens"]) == ("PreTrainedTokenizerFast", {})
    assert "<|im_start|>" in transformers.AutoTokenizer.from_pretrained("saved").all_special_tokens


def test_a_class_that_builds_what_its_file_says_is_kept(bert):
    assert load_tokenizer(str(bert)).files == hub.read_files(bert, hub.TOKENIZER_FILES)


@pytest.mark.parametrize(("model_type", "is_forced"), [("llama", False), ("qwen2", True)])
def test_an_architecture_that_forces_another_class_is_pointed_out(caplog, model_type, is_forced):
    expected = save_under_class("GPT2Tokenizer", lower_casing)
    files = load_tokenizer("own").files | {"config.json": json.dumps({"model_type": model_type}).encode()}
    note_forced_class(files)
    hub.write_files(Path("saved"), files)
    assert (transformers.AutoTokenizer.from_pretrained("saved")(STEPS).input_ids != expected) == is_forced
    assert ("PreTrainedTokenizerFast.from_pretrained" in caplog.text) == is_forced
    assert transformers.PreTrainedTokenizerFast.from_pretrained("saved")(STEPS).input_ids == expected
