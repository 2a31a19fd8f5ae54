"""A mixture of experts trains on its config's balance loss, and in the precision that was asked for."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import padless
from padless.batching.assignment import BatchLayout
from padless.batching.collate import collate
from padless.models.kinds import DECODER
from padless.models.probing.probe import probe
from padless.planning.host_batch import HostBatch
from padless.tasks.registry import find_task
from tests.support import (
    documents,
    flat,
    gradient,
    jsonl,
    load,
    read_jsonl,
    relative,
    save_model,
    stored,
    tiny_model,
)

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
RECORDS = documents([30, 2, 9, 17])
SGD = {"optimizer": "momentum", "lr": 0.5, "schedule": "constant", "warmup_steps": 0, "clip_norm": 0, "weight_decay": 0}


def stock_output(model, sequences):
    """Of the stock model with its own loss, on one padded batch."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids).long() for ids in sequences], True, -100)
    return model(input_ids=ids.clamp(min=0), attention_mask=(ids >= 0).long(), labels=ids, use_cache=False)


def test_the_command_trains_on_the_configs_balance_loss_and_evaluates_without_it(cli):
    folder, data = save_model("model", "qwen3_moe", **BALANCED), jsonl("a.jsonl", RECORDS)
    model = load(folder)
    expected = stock_output(model, [ids.astype(int) for ids, _ in stored(data)])
    expected.loss.backward()
    padless.train(model=folder, data=data, out="run", steps=1, step_tokens=999, precision="fp32", device="cpu", **SGD)
    (line,) = read_jsonl("run/metrics.jsonl")
    assert [line["loss"], line["balance_loss"]] == pytest.approx([expected.loss.item(), expected.aux_loss.item()])
    change = flat(load("run/model").parameters()) - flat(model.parameters())
    assert relative(change, -0.5 * gradient(model)) < 1e-5
    score = cli.json("eval", "--model", folder, "--data", data, "--precision", "fp32")
    assert score["loss"] == pytest.approx((expected.loss - 0.5 * expected.aux_loss).item())
    cli("generate", "--model", "run/model", "--prompt", "red", "--max-new-tokens", 3)


@pytest.mark.parametrize("layout", ["flat", "rows"])
@pytest.mark.parametrize("is_packed", [True, False])
@pytest.mark.usefixtures("no_grouped_modules")
def test_a_wrapped_model_has_the_stock_loss_with_its_balance_loss(layout, is_packed):
    model, store = tiny_model("mixtral", **BALANCED), stored(jsonl("a.jsonl", RECORDS))
    if not is_packed:
        attention = model.model.layers[0].self_attn
        attention.register_forward_pre_hook(lambda _, given, named: (given, named | {"tilt": 1}), with_kwargs=True)
    expected = stock_output(model, [ids.astype(int) for ids, _ in store]).loss
    expected.backward()
    expected_gradient = gradient(model)
    share = padless.wrap(model)
    (step,) = padless.Loader(store, max_length=64, step_tokens=999, micro_tokens=256, layout=layout)
    found = sum(map(share, step))
    found.backward()
    assert share.verdict.path == ("packed" if is_packed else "padded")
    assert found.item() == pytest.approx(expected.item(), rel=1e-6)
    assert relative(gradient(model), expected_gradient) < 1e-5


def test_a_filler_has_no_part_in_the_balance_loss():
    model, ids = tiny_model("mixtral", **BALANCED), np.arange(5, 10)
    expected = stock_output(model, [ids]).loss.item()
    probed = probe(model, DECODER, "tiny", "fp32", BatchLayout(99, few_sizes=True), 256, require_packed=True)
    tokens = HostBatch.shifted(ids, ids > 0, np.array([5]))
    batch = collate(tokens, {}, probed.layout, model.device)
    assert len(batch.input_ids) > len(ids)
    sums = probed.packed.train()(batch, find_task("causal").loss)
    sums = probed.packed.with_balance_loss(sums, sums["expert_load"], 4)
    assert sums["loss"].item() / 4 == pytest.approx(expected, rel=1e-6)


def test_any_other_term_of_a_models_own_loss_is_refused():
    class Weighted(transformers.LlamaForCausalLM):
        def forward(self, *arguments, **keywords):
            output = super().forward(*arguments, **keywords)
            if output.loss is not None:
                output.loss = output.loss + 1e-3 * output.logits.logsumexp(-1).square().mean()
            return output

    subclassed = Weighted(tiny_model(z_loss_weight=1e-3).config)
    with pytest.raises(padless.UserError, match=r"its own loss is not the cross-entropy.* Set z_loss_weight to 0"):
        padless.wrap(subclassed)
    smoothed = tiny_model(initializer_range=0.2)
    smoothed.loss_function = lambda logits, labels, **_: F.cross_entropy(
        logits[0, :-1], labels[0, 1:], label_smoothing=0.1
    )
    with pytest.raises(padless.UserError, match="its own loss is not the cross-entropy"):
        padless.wrap(smoothed)


class Products(TorchDispatchMode):
    """Notes the type of each matrix product that has `width` among its sizes."""

    def __init__(self, width):
        super().__init__()
        self.width = width
        self.dtypes = []
        self.operators = set()

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        is_product = operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten._grouped_mm)
        if is_product and self.width in arguments[1].shape[-2:]:
            self.dtypes.append(arguments[1].dtype)
            self.operators.add(operator.overloadpacket)
        return operator(*arguments, **keywords or {})


def products_of_a_step(width, **options):
    """Those of the experts, in training and in evaluation."""
    products = Products(width)

    class WatchTheStep(padless.Callback):
        def on_train_begin(self, trainer):
            watching.enter_context(products)

        def on_evaluate(self, trainer, metrics):
            if metrics["step"]:
                watching.close()

    folder, data = save_model("model", "qwen3_moe", moe_intermediate_size=width), jsonl("a.jsonl", RECORDS)
    options |= {"out": "run", "steps": 1, "device": "cpu", "eval_data": jsonl("b.jsonl", documents([6]))}
    with ExitStack() as watching:
        padless.Trainer(folder, data, callbacks=[WatchTheStep()], **options).fit()
    return products


@pytest.mark.parametrize(
    ("precision", "dtype", "options"),
    [
        ("fp32", torch.float32, {}),
        ("bf16", torch.bfloat16, {"activation_checkpointing": True}),
        ("fp16", torch.float16, {"loss_scale": 8}),
        ("bf16", torch.bfloat16, {"lora_rank": 2}),
    ],
)
def test_experts_use_grouped_products_in_the_precision_that_is_asked_for(precision, dtype, options):
    products = products_of_a_step(24, precision=precision, **options)
    assert (products.operators, set(products.dtypes)) == ({torch.ops.aten._grouped_mm}, {dtype})


def test_experts_of_a_width_that_grouped_products_cannot_take_run_one_by_one_in_bf16():
    products = products_of_a_step(20, precision="bf16")
    assert (products.operators, set(products.dtypes)) == ({torch.ops.aten.mm}, {torch.bfloat16})


def test_a_wrapped_models_experts_use_grouped_products():
    share = padless.wrap(tiny_model("qwen3_moe", moe_intermediate_size=24))
    (step,) = padless.Loader(stored(jsonl("a.jsonl", RECORDS)), max_length=64, step_tokens=999)
    with Products(24) as products:
        sum(map(share, step)).backward()
    assert products.operators == {torch.ops.aten._grouped_mm}
