"""Standing tests 2 and 3 for translation, and its models in other tools."""

import json
import signal
from functools import partial
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers

from padless.tasks.translation.vocabularies import learn_pieces
from tests import faults
from tests.processes import run
from tests.support import flat, read_jsonl, relative
from tests.translators import (
    ENGLISH,
    GERMAN,
    TINY,
    files,
    hold_still,
    load_translator,
    plain_loss,
    save_translator,
    sentences,
)

SIDES = sentences([12, 3, 9, 9, 1, 14, 2, 5, 7])
USUAL = ("--task", "translation", "--device", "cpu", "--precision", "fp32", "--micro-tokens", 40)
SGD = ("--optimizer", "momentum", "--lr", 0.1, "--schedule", "constant", "--clip-norm", 0, "--dropout", 0)
WHOLE_STEPS = (*SGD, "--epochs", 3, "--step-tokens", 999, "--keep-last", 0)


def command(model, *flags, out="run", sides=SIDES):
    return ["train", "--model", model, *files(sides), "--out", out, *USUAL, *flags]


def weights(folder):
    return flat(load_translator(folder).state_dict().values())


def error_against_plain_training(model, smoothing):
    stock = load_translator(model)
    optimizer = torch.optim.SGD(stock.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        plain_loss(stock, SIDES, model, smoothing).backward()
        hold_still(stock)
        optimizer.step()
        optimizer.zero_grad()
    return relative(weights("run/model") - weights(model), flat(stock.state_dict().values()) - weights(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ranks", "flags"),
    [
        ("marian", 1, ("--micro-tokens", 1)),
        ("marian", 3, ()),
        ("pegasus", 2, ("--shard", "--activation-checkpointing")),
        ("mvp", 2, ()),
        ("t5", 2, ("--shard",)),
    ],
)
def test_any_ranks_give_the_plain_result(cli, kind, ranks, flags):
    model = save_translator("start", kind)
    launch = cli if ranks == 1 else partial(run, ranks=ranks)
    launch(*command(model, *WHOLE_STEPS, "--label-smoothing", 0.2, *flags))
    assert error_against_plain_training(model, 0.2) < 1e-5
    first = read_jsonl("run/metrics.jsonl")[0]
    assert first["cross_entropy"] == pytest.approx(plain_loss(load_translator(model), SIDES, model).item(), rel=1e-6)


@pytest.mark.slow
def test_control_ranks_that_do_not_reduce_give_another():
    model = save_translator("start")
    run(*command(model, *WHOLE_STEPS, "--label-smoothing", 0), ranks=2, before=faults.no_reduction)
    assert error_against_plain_training(model, 0) > 0.1


LONG = ("--lr", 0.01, "--steps", 6, "--step-tokens", 30, "--save-every", 3, "--smoothing", 0.1, "--eval-every", 2)
LONG += ("--length-factor", 0, *TINY)


def results(out):
    scores = json.loads(Path(out, "run.json").read_text())["evaluations"]
    return [score["chrf"] for score in scores], flat(weights(f"{out}/{name}") for name in ("model", "best-chrf"))


@pytest.mark.slow
def test_killed_and_resumed_is_bit_identical_in_its_average_and_its_best_models():
    arguments = partial(command, "transformer-tiny", *LONG, *files(SIDES, flag="--eval-"))
    run(*arguments(out="whole"))
    run(*arguments(), before=partial(faults.killed_in_step, 4), status=-signal.SIGKILL)
    assert "checkpoint of step 3" in run(*arguments())
    assert (results("run")[0], results("run")[1].equal(results("whole")[1])) == (results("whole")[0], True)


@pytest.mark.slow
def test_a_run_resumes_and_translates_on_other_ranks_sharded_or_not(cli):
    flags = (*LONG, *SGD, *files(SIDES, flag="--eval-"), "--batch-lines", 2)
    arguments = partial(command, "transformer-tiny", *flags)
    cli(*arguments(out="whole"))
    run(*arguments("--shard"), ranks=2, before=partial(faults.killed_in_step, 4), status=-signal.SIGKILL)
    assert "checkpoint of step 3" in run(*arguments(), ranks=3)
    assert (results("run")[0], relative(results("run")[1], results("whole")[1]) < 1e-6) == (results("whole")[0], True)


@pytest.mark.parametrize("flags", [("--optimizer", "thor"), ("--stream", "--step-tokens", 40, "--max-length", 32)])
def test_thor_and_streams_serve_it(cli, flags):
    cli(*command(save_translator("start"), "--steps", 20, "--keep-last", 0, "--lr", 0.02, "--dropout", 0, *flags))
    assert plain_loss(load_translator("run/model"), SIDES, "start") < 0.8 * plain_loss(
        load_translator("start"), SIDES, "start"
    )


@pytest.mark.parametrize(
    ("pre_norm", "flags"), [(False, ()), (True, ()), (False, ("--pretokenized",)), (True, ("--pretokenized",))]
)
def test_a_trained_model_is_a_stock_one_and_converts_to_ctranslate2(cli, pre_norm, flags):
    converters = pytest.importorskip("ctranslate2.converters")
    import ctranslate2

    held = sentences([1, 2, 3] * 5, seed=1)
    plan = ("--steps", 60, "--step-tokens", 120, "--micro-tokens", 999, "--lr", 0.01, "--dropout", 0, "--keep-last", 0)
    plan += ("--metrics", "chrf", "--max-length", 16)
    flags = (*flags, *plan, *files(held, "held", "--eval-"), "--select", "last", "--beam-size", 1)
    cli(*command("transformer-tiny", *TINY, f"normalize_before={pre_norm}", *flags, sides=sentences([1, 2, 3] * 99)))
    model, tokenizer = load_translator("run/model"), transformers.AutoTokenizer.from_pretrained("run/model")
    assert type(model).__name__ == ("PegasusForConditionalGeneration" if pre_norm else "MarianMTModel")
    last = json.loads(Path("run/run.json").read_text())["evaluations"][-1]
    assert (last["loss"], last["chrf"] > 60) == (
        pytest.approx(plain_loss(model, held, "run/model").item(), rel=1e-4),
        True,
    )
    assert (
        cli("translate", "--model", "run/model", "held.en", "--beam-size", 1)
        == Path("run/translations/step-60.txt").read_text()
    )

    converted = ctranslate2.Translator(converters.TransformersConverter("run/model").convert("converted"))
    for line in held[0]:
        ids = tokenizer(line, return_tensors="pt")
        expected = tokenizer.convert_ids_to_tokens(model.generate(**ids)[0, 1:-1].tolist())
        (found,) = converted.translate_batch([tokenizer.convert_ids_to_tokens(ids.input_ids[0].tolist())], beam_size=1)
        assert found.hypotheses[0] == expected


def tokenizer_with_languages(family):
    """Return a tiny tokenizer of the family's own class, and its codes for English and German."""
    controls = ["<s>", "<pad>", "</s>", "<unk>"]
    words = ["▁" + word for word in (*ENGLISH, *" ".join(GERMAN).split())]
    letters = {entry: n for n, entry in enumerate([*controls, *sorted({*"".join(words)})])}
    if family == "Nllb":
        return transformers.NllbTokenizer(vocab=letters, merges=[]), ("eng_Latn", "deu_Latn")
    if family == "M2M100":
        Path("pieces").write_bytes(learn_pieces(SIDES[1], {*"".join(ENGLISH + GERMAN)} - {" "}, 50))
        pieces = sentencepiece.SentencePieceProcessor("pieces").id_to_piece(list(range(2, 49)))
        Path("vocab.json").write_text(json.dumps({entry: n for n, entry in enumerate([*controls, *pieces])}))
        return transformers.M2M100Tokenizer("vocab.json", "pieces"), ("en", "de")
    tokenizer_class = getattr(transformers, f"{family}Tokenizer")
    return tokenizer_class(vocab=[(entry, -1.0) for entry in (*controls, *words)]), ("en_XX", "de_DE")


@pytest.mark.parametrize(
    ("kind", "family"), [("m2m_100", "Nllb"), ("m2m_100", "M2M100"), ("mbart", "MBart"), ("mbart", "MBart50")]
)
def test_languages_are_set_saved_and_forced(cli, kind, family):
    stock, codes = tokenizer_with_languages(family)
    german = stock.convert_tokens_to_ids("__de__" if family == "M2M100" else codes[1])
    ids = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2, "max_position_embeddings": 128}
    folder = save_translator("start", kind, vocab_size=max(len(stock), german + 120), **ids)
    for file in folder.glob("tokenizer*"):
        file.unlink()
    stock.save_pretrained(folder)
    plan = ("--steps", 20, "--step-tokens", 999, "--micro-tokens", 9999, "--lr", 0.02, "--dropout", 0, "--keep-last", 0)
    arguments = command(folder, *plan, "--label-smoothing", 0, "--source-lang", codes[0])
    assert "needs --target-lang" in cli.fails(*arguments)
    cli(*arguments, "--target-lang", codes[1], "--require-packed")
    expected = plain_loss(load_translator(folder), SIDES, "run/model").item()
    assert read_jsonl("run/metrics.jsonl")[0]["loss"] == pytest.approx(expected, rel=1e-6)
    model, tokenizer = load_translator("run/model"), transformers.AutoTokenizer.from_pretrained("run/model")
    written = model.generate(**tokenizer(SIDES[0][1], return_tensors="pt"), max_length=5)[0].tolist()
    before_text = 1 if family == "MBart" else 2
    assert written[before_text - 1] == german
    Path("one.en").write_text(SIDES[0][1])
    translated = cli("translate", "--model", "run/model", "one.en", "--length-factor", 0)
    assert translated.strip() == tokenizer.decode(written[before_text:], skip_special_tokens=True).strip() != ""
