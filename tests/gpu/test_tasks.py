"""Each task trains, scores and writes on the device as it does on the CPU."""

from pathlib import Path

import pytest
import torch

import padless
from padless import api
from padless.config.commands import EvalConfig, GenerateConfig
from padless.config.parsing import from_keywords
from tests import encoders, translators
from tests.gpu.support import some_only_on_a_real_gpu, update
from tests.support import gradient, load, relative, stock_loss


def assert_same_scores(**options):
    scores = [
        api.evaluate(from_keywords(EvalConfig, {"device": device, "precision": "fp32", **options}))[0]
        for device in ("cuda", "cpu")
    ]
    assert scores[0].loss == pytest.approx(scores[1].loss, rel=1e-5)
    assert (scores[0].targets, scores[0].chrf) == (scores[1].targets, scores[1].chrf)


@pytest.mark.parametrize("kind", some_only_on_a_real_gpu(encoders.PACKED, ("bert", "nezha", "modernbert")))
def test_masked_training_gives_the_cpus_weights_and_is_packed_in_bf16(kind):
    store = encoders.masked_store(encoders.articles([9, 1, 4, 7, 12]))
    options = {"task": "masked", "model": encoders.save_encoder("start", kind), "data": store, "lr": 0.05}
    options |= {"next_sentence": kind in ("bert", "nezha"), "require_packed": True}
    assert relative(update("gpu", "cuda", **options), update("cpu", "cpu", **options)) < 1e-4
    assert update("half", "cuda", precision="bf16", dropout=0.1, **options).isfinite().all()


@pytest.mark.parametrize("kind", some_only_on_a_real_gpu([*translators.PACKED, "t5"], ("marian", "t5")))
def test_translation_gives_the_cpus_weights_and_trains_in_bf16(kind):
    start = translators.save_translator("start", kind)
    store = translators.pair_store(translators.sentences([12, 3, 9, 9, 1, 14]), start)
    options = {"task": "translation", "model": start, "data": store, "lr": 0.1, "label_smoothing": 0.1}
    options |= {"smoothing": 0.1, "eval_data": store, "metrics": "loss", "require_packed": kind != "t5"}
    assert relative(update("gpu", "cuda", **options), update("cpu", "cpu", **options)) < 1e-4
    assert update("half", "cuda", precision="bf16", dropout=0.1, **options).isfinite().all()


def test_causal_scores_and_text_are_the_cpus(causal):
    assert_same_scores(**causal)
    configs = [{"model": causal["model"], "device": device, "max_new_tokens": 5} for device in ("cuda", "cpu")]
    on_gpu, on_cpu = (api.generator(from_keywords(GenerateConfig, config))("red cat") for config in configs)
    assert on_gpu == on_cpu


def test_masked_scores_without_pairs_are_the_cpus(bert):
    assert_same_scores(task="masked", model=bert, data=encoders.masked_store(encoders.articles([9, 1, 4])))


def test_translations_are_the_cpus():
    model = translators.save_translator("start", max_position_embeddings=16)
    assert_same_scores(
        task="translation", model=model, data=translators.pair_store(translators.sentences([3, 5]), model)
    )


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
