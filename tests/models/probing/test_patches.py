"""Patches can be applied twice, and undone."""

from functools import partial

import pytest
import torch

from padless.models.patches import PATCHES, apply_patches
from tests.encoders import tiny_encoder
from tests.support import tiny_model
from tests.translators import tiny_translator

MODELS = {
    "recurrent": partial(tiny_model, "mamba"),
    "decoder": tiny_model,
    "encoder": tiny_encoder,
    "encoder-decoder": tiny_translator,
    "own attention": partial(tiny_encoder, "deberta-v2"),
    "own positions": partial(tiny_translator, "bart"),
    "position bias": partial(tiny_translator, "t5"),
}


def structure(model):
    """Return all that a patch changes."""
    modules = [
        (type(module), module.forward, *module._forward_pre_hooks.values(), *module._forward_hooks.values())
        for module in model.modules()
    ]
    return model.config._attn_implementation, modules


@torch.no_grad()
def logits(model):
    ids = torch.arange(2, 9)[None]
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **inputs)[0]


@pytest.mark.parametrize("kind", MODELS)
def test_undoing_restores_the_model(kind):
    model = MODELS[kind]()
    before = structure(model)
    expected = logits(model)
    undo = apply_patches(model)
    assert structure(model) != before
    undo()
    assert structure(model) == before
    assert logits(model).equal(expected)


@pytest.mark.parametrize("kind", MODELS)
def test_applying_them_again_changes_nothing_and_undoes_nothing(kind):
    model = MODELS[kind]()
    apply_patches(model)
    patched = structure(model)
    undo = apply_patches(model)
    assert structure(model) == patched
    undo()
    assert structure(model) == patched


def test_a_patch_that_fails_undoes_those_before_it():
    def failing(model):
        raise ValueError("no such layer")

    model = tiny_encoder()
    before = structure(model)
    with pytest.raises(ValueError, match="no such layer"):
        apply_patches(model, [*PATCHES, failing])
    assert structure(model) == before
