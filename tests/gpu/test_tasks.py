"""Each task trains, scores and writes on the device as it does on the CPU."""

from pathlib import Path

import pytest
import torch

import padless
from padless.cli.generate import generator
from padless.config.commands import GenerateConfig
from padless.config.parsing import from_keywords
from tests import encoders, translators
from tests.gpu.support import some_only_on_a_real_gpu, update
from tests.support import gradient, load, relative, sentence, stock_loss


def assert_same_scores(cli, **options):
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    on_gpu, on_cpu = (cli.json("eval", "--device", device, "--precision", "fp32", *flags) for device in ("cuda", "cpu"))
    assert on_gpu["loss"] == pytest.approx(on_cpu["loss"], rel=1e-5)
    assert (on_gpu["targets"], on_gpu.get("chrf")) == (on_cpu["targets"], on_cpu.get("chrf"))


@pytest.mark.parametrize("kind", some_only_on_a_real_gpu(encoders.PACKED, ("bert", "nezha", "modernbert")))
def test_masked_training_gives_the_cpus_weights_and_is_packed_in_bf16(kind):
    store = encoders.masked_store(encoders.articles([9, 1, 4, 7, 12]))
    options = {"task": "masked", "model": encoders.save_encoder("start", kind), "data": store, "lr": 0.05}
    options |= {"next_sentence": kind in ("bert", "nezha"), "require_packed": True}
    assert relative(update("gpu", "cuda", **options), update("cpu", "cpu", **options)) < 1e-4
    assert update("half", "cuda", precision="bf16", dropout=0.1, **options).isfinite().all()


@pytest.mark.parametrize("kind", some_only_on_a_real_gpu(translators.PACKED, ("marian", "t5")))
def test_translation_gives_the_cpus_weights_and_trains_in_bf16(kind):
    start = translators.save_translator("start", kind)
    store = translators.pair_store(translators.sentences([12, 3, 9, 9, 1, 14]), start)
    options = {"task": "translation", "model": start, "data": store, "lr": 0.1, "label_smoothing": 0.1}
    options |= {"smoothing": 0.1, "eval_data": store, "metrics": "loss", "require_packed": True}
    assert relative(update("gpu", "cuda", **options), update("cpu", "cpu", **options)) < 1e-4
    assert update("half", "cuda", precision="bf16", dropout=0.1, **options).isfinite().all()


@pytest.mark.parametrize("body", ["bert", "llama"])
def test_a_reward_model_gives_the_cpus_weights_and_is_packed_in_bf16(body, request):
    pairs = [{"prompt": sentence(20, seed), "chosen": "red", "rejected": sentence(3 + seed)} for seed in range(3)]
    options = {"task": "reward", "data": pairs, "lr": 0.05, "require_packed": True}
    padless.train(model=request.getfixturevalue(body), out="start", steps=1, device="cpu", **options)
    options["model"] = "start/model"
    assert relative(update("gpu", "cuda", **options), update("cpu", "cpu", **options)) < 1e-4
    assert update("half", "cuda", precision="bf16", dropout=0.1, **options).isfinite().all()


@pytest.mark.parametrize("loss", ["dpo", "orpo", "kto"])
def test_a_preference_loss_gives_the_cpus_weights_and_trains_in_bf16(loss, llama):
    pairs = [{"prompt": sentence(20, seed), "chosen": "red", "rejected": sentence(3 + seed)} for seed in range(3)]
    options = {"model": str(llama), "task": "preference", "loss": loss, "data": pairs, "lr": 0.05}
    on_gpu = update("gpu", "cuda", cache_dir="of-gpu", **options)  # So that each device runs the reference.
    assert relative(on_gpu, update("cpu", "cpu", **options)) < 1e-4
    assert update("half", "cuda", precision="bf16", **options).isfinite().all()


def test_causal_scores_and_text_are_the_cpus(cli, causal):
    assert_same_scores(cli, **causal)
    configs = [{"model": causal["model"], "device": device, "max_new_tokens": 5} for device in ("cuda", "cpu")]
    on_gpu, on_cpu = (generator(from_keywords(GenerateConfig, config))("red cat") for config in configs)
    assert on_gpu == on_cpu


def test_masked_scores_without_pairs_are_the_cpus(cli, bert):
    encoders.masked_store(encoders.articles([9, 1, 4]))
    assert_same_scores(cli, task="masked", model=bert, data="store")


def test_translations_are_the_cpus(cli):
    model = translators.save_translator("start", max_position_embeddings=16)
    translators.pair_store(translators.sentences([3, 5]), model)
    assert_same_scores(cli, task="translation", model=model, data="store")


@pytest.mark.parametrize("loader_device", ["cpu", "cuda"])
def test_a_wrapped_model_has_the_stock_gradient(causal, loader_device):
    store = padless.prepare(causal["data"], tokenizer=causal["model"], out=Path("store"))
    model = load(causal["model"]).cuda()
    stock_loss(model, [(torch.tensor(ids.tolist()), trained.tolist()) for ids, trained in store]).backward()
    expected = gradient(model)
    wrapped = padless.wrap(model)
    for batch in padless.Loader(store, max_length=256, step_tokens=9999, device=loader_device).step(0):
        wrapped(batch).backward()
    assert relative(gradient(model), expected) < 1e-5
