"""A model that its owner has loaded is trained in place, to what its folder would be trained to."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import padless
from tests.runs import RECORDS, StopAfter, column, weights
from tests.support import chat, load, save_model, sentence, stock_tokenizer, tiny_model
from tests.training.test_trainer import HELD_OUT, OPTIONS, plain_loss

IDS = torch.arange(5, 25)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(IDS).logits


def form_of(model):
    """All of a model but the values of its weights."""
    modules = [(type(m), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
    tensors = [(id(w), w.dtype, w.requires_grad, w.grad) for w in model.parameters()]
    return modules, tensors, model.config.to_dict(), model.config._attn_implementation


def with_adapter(folder, **settings):
    return peft.get_peft_model(load(folder), peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], **settings))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_gets_the_weights_that_its_folder_would_and_nothing_else_of_it_changes(llama, dtype):
    transformers.AutoTokenizer.from_pretrained(llama).save_pretrained("start")
    load(llama).to(dtype).save_pretrained("start")
    padless.train("start", RECORDS, **OPTIONS | {"out": "by-name"})
    model = transformers.AutoModelForCausalLM.from_pretrained("start", dtype=dtype)
    before = form_of(model)
    live = []

    class Peek(StopAfter):
        def on_step_end(self, trainer, metrics):
            super().on_step_end(trainer, metrics)
            assert trainer.model is model
            live.append((plain_loss(model, llama), trainer.evaluate(HELD_OUT)["loss"]))

    trainer = padless.Trainer(model, RECORDS, callbacks=[Peek(2)], **OPTIONS)
    assert trainer.fit().model is None
    trainer.fit()
    assert form_of(model) == before
    assert column("loss") == column("loss", "by-name")
    assert weights() == weights("by-name/model")
    torch.testing.assert_close(model.state_dict(), load("run/model").to(dtype).state_dict(), rtol=0, atol=0)
    assert [own for own, _ in live] == pytest.approx([ours for _, ours in live])
    assert trainer.evaluate(HELD_OUT)["loss"] == pytest.approx(plain_loss(load("run/model").float(), llama))


@pytest.mark.parametrize("options", [{}, {"smoothing": 0.1}, {"lora_rank": 2}], ids=["last", "smoothed", "merged"])
def test_it_ends_with_the_result_even_if_the_run_had_finished(llama, options):
    for _ in range(2):
        model = load(llama)
        before = form_of(model)
        padless.train(model, RECORDS, **OPTIONS | options)
        assert form_of(model) == before
        torch.testing.assert_close(logits(model), logits(load("run/model")), rtol=0, atol=0)
        assert not torch.allclose(logits(model), logits(load(llama)), atol=1e-3)
    with pytest.raises(padless.UserError, match="its starting model has changed"):
        padless.train(model, RECORDS, **OPTIONS | options)


def test_frozen_weights_stay_and_a_model_with_no_folder_needs_only_a_tokenizer():
    model = tiny_model(tie_word_embeddings=False)
    model.model.embed_tokens.requires_grad_(False)
    start = copy.deepcopy(model.state_dict())
    with pytest.raises(padless.UserError, match="Give tokenizer="):
        padless.Trainer(model, RECORDS, **OPTIONS)
    padless.train(model, RECORDS, tokenizer=stock_tokenizer(), **OPTIONS)
    unchanged = [name for name, weight in model.state_dict().items() if torch.equal(weight, start[name])]
    assert unchanged == ["model.embed_tokens.weight"]
    assert transformers.pipeline("text-generation", "run/model")("red", max_new_tokens=2)


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["norm"]}], ids=["lora", "with whole modules"])
def test_a_peft_model_trains_as_its_saved_adapter_does(llama, settings):
    model = with_adapter(llama, **settings)
    model.save_pretrained("start")
    padless.train("start", RECORDS, **OPTIONS | {"out": "by-name"})
    before = form_of(model)
    padless.train(model, RECORDS, callbacks=[StopAfter(2)], **OPTIONS)
    assert form_of(model) == before

    model = with_adapter(llama, **settings)  # As in a new process, whose adapter is drawn anew.
    trainer = padless.Trainer(model, RECORDS, **OPTIONS)
    trainer.fit()
    assert column("loss") == column("loss", "by-name")
    file = "adapter/adapter_model.safetensors"
    torch.testing.assert_close(peft.get_peft_model_state_dict(model), load_file(f"by-name/{file}"), rtol=0, atol=0)
    assert trainer.evaluate(HELD_OUT)["loss"] == pytest.approx(plain_loss(model.eval(), llama))
    torch.testing.assert_close(logits(load("run/model")), logits(model))
    torch.testing.assert_close(logits(peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")), logits(model))
    with model.disable_adapter():  # Neither saving nor evaluating has merged it into the owner's base.
        torch.testing.assert_close(logits(model), logits(load(llama)), rtol=0, atol=0)

    again = with_adapter(llama, **settings)
    padless.train(again, RECORDS, **OPTIONS)
    torch.testing.assert_close(logits(again), logits(model), rtol=0, atol=0)


def test_an_encoder_and_an_encoder_decoder(bert):
    padless.train(bert, RECORDS, task="masked", next_sentence=True, **OPTIONS | {"out": "by-name", "step_tokens": 99})
    model = transformers.BertForPreTraining.from_pretrained(bert)
    padless.train(model, RECORDS, task="masked", next_sentence=True, **OPTIONS | {"step_tokens": 99})
    assert column("loss") == column("loss", "by-name")
    torch.testing.assert_close(model.state_dict(), type(model).from_pretrained("by-name/model").state_dict())

    pairs = [{"source": sentence(2 + n % 5, n), "target": sentence(3, 50 + n)} for n in range(40)]
    options = OPTIONS | {"task": "translation", "steps": 2}
    sizes = {"d_model": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    start = padless.train(
        "transformer-tiny", pairs, **options | {"out": "new", "vocab_size": 60, "model_config": sizes}
    )
    padless.train(start.model, pairs, **options | {"out": "tuned"})
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(start.model)
    trainer = padless.Trainer(model, pairs, **options | {"out": "loaded"})
    trainer.fit()
    assert weights("loaded/model") == weights("tuned/model")
    assert trainer.evaluate(pairs[:2])["chrf"] is not None


def test_changed_weights_are_never_taken_for_the_start(llama):
    trainer = padless.Trainer(load(llama), RECORDS, callbacks=[StopAfter(2)], **OPTIONS | {"keep_last": 0})
    trainer.fit()
    with pytest.raises(padless.UserError, match="has no checkpoint to go on from"):
        trainer.fit()


def test_what_cannot_be_honoured_is_refused(llama):
    def refusal(model, **options):
        with pytest.raises(padless.UserError) as raised:
            padless.train(model, RECORDS, **OPTIONS | options)
        assert not Path("run/model").exists()
        return str(raised.value)

    assert "dropout cannot act on a model that is loaded already" in refusal(load(llama), dropout=0.0)
    assert "shard cannot act" in refusal(load(llama), shard=True)
    assert "resize_token_embeddings(400)" in refusal(load(llama), tokenizer=tokenizer_of_size(400))
    assert "is not a masked language model" in refusal(load(llama), task="masked")
    assert "no transformers model with a vocabulary head" in refusal(load(llama).model)
    assert "are frozen" in refusal(load(llama).requires_grad_(False))
    assert "--lora-rank is 4" in refusal(with_adapter(llama), lora_rank=4)
    model = with_adapter(llama)
    model.get_base_model().model.norm.requires_grad_()
    assert "model.norm.weight is trainable, but no part of that" in refusal(model)
    model = with_adapter(llama)
    model.merge_adapter()
    assert "unmerge_adapter()" in refusal(model)
    assert "{'model.embed_tokens': [5, 9]}" in refusal(with_adapter(llama, trainable_token_indices=[9, 5]))
    assert "merge_and_unload()" in refusal(with_adapter(llama, init_lora_weights="pissa"))
    assert "type IA3" in refusal(peft.get_peft_model(load(llama), peft.IA3Config()))
    model = load(llama)
    model.lm_head.weight.register_hook(lambda gradient: gradient * 0)
    assert "a hook on its gradient" in refusal(model)

    class Casting(padless.Callback):
        def on_step_end(self, trainer, metrics):
            trainer.model.bfloat16().float()

    assert "A callback has cast" in refusal(load(llama), callbacks=[Casting()])


def test_an_untied_head_needs_the_embeddings_trained_rows_too():
    folder = save_model("untied", tie_word_embeddings=False)
    for indices in ([5, 9], {"embed_tokens": [5], "lm_head": [9]}):
        with pytest.raises(padless.UserError, match=r"model.embed_tokens': \[5, 9\], 'lm_head': \[5, 9\]"):
            padless.train(with_adapter(folder, trainable_token_indices=indices), RECORDS, **OPTIONS)
    model = with_adapter(folder, trainable_token_indices={"model.embed_tokens": [5, 9], "lm_head": [5, 9]})
    padless.train(model, RECORDS, **OPTIONS)
    torch.testing.assert_close(logits(model), logits(load("run/model")))


def test_any_change_to_a_weight_or_an_adapters_settings_makes_another_run(llama):
    padless.train(with_adapter(llama), RECORDS, **OPTIONS)
    edited = with_adapter(llama)
    edited.get_input_embeddings().weight[5, 1] += 1
    for model in (edited, with_adapter(llama, use_rslora=True), with_adapter(llama, lora_alpha=64)):
        with pytest.raises(padless.UserError, match="its starting model has changed"):
            padless.train(model, RECORDS, **OPTIONS)


def test_an_added_adapter_reaches_the_model_only_at_the_end_with_the_stop_that_it_has_learnt(llama):
    stop = stock_tokenizer().convert_tokens_to_ids("<|im_end|>")
    model = load(llama)
    model.get_input_embeddings().weight.data[stop] = 0  # As in a base model, so its row is trained anew.
    start = copy.deepcopy(model.state_dict())
    chats = [chat(sentence(2, n), sentence(2, 9 + n)) for n in range(6)]
    trainer = padless.Trainer(model, chats, callbacks=[StopAfter(2)], lora_rank=2, **OPTIONS | {"step_tokens": 99})
    trainer.fit()
    torch.testing.assert_close(model.state_dict(), start, rtol=0, atol=0)
    with pytest.raises(padless.UserError, match="The adapter is only in run/checkpoints/step-2"):
        trainer.evaluate(chats)
    trainer.fit()
    torch.testing.assert_close(logits(model), logits(load("run/model")), rtol=0, atol=0)
    assert model.generation_config.eos_token_id == [stop, 0]


def tokenizer_of_size(size):
    tokenizer = stock_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(size - len(tokenizer))])
    return tokenizer
