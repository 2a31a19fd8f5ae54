"""A lazy model has the weights of one that is loaded whole, holds none of them, and reads only what is asked for."""

from pathlib import Path

import peft
import pytest
import torch
from torch.utils._pytree import tree_leaves

from padless.config.options import LoraOptions, ModelOptions
from padless.errors import UserError
from padless.models import weight_files
from padless.models.adapters import LoraSpec, adapt
from padless.models.devices import HOST
from padless.models.kinds import ALL_KINDS
from padless.models.lazy import LazyTensor, as_lazy, read
from padless.models.source import open_source
from padless.models.weights import load_model
from tests.encoders import save_encoder
from tests.support import load, save_model, tiny_model
from tests.translators import save_translator


def source_of(folder, **options):
    return open_source(ModelOptions(name=str(folder), **options), ALL_KINDS)


def assert_same(lazy, whole):
    found = dict(lazy.named_parameters()) | dict(lazy.named_buffers())
    expected = dict(whole.named_parameters()) | dict(whole.named_buffers())
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        # As bytes, since 4-bit weights are packed into floats that may be NaN.
        assert torch.equal(*(each.flatten().view(torch.uint8) for each in (read(found[name]), tensor.detach()))), name


def held_values(tensor):
    """Return how many values a tensor keeps in memory, in the calls that would compute it."""
    if not isinstance(tensor, LazyTensor):
        return tensor.numel()
    calls, held = [tensor._call()], 0
    while calls:
        call = calls.pop()
        for leaf in tree_leaves((call.arguments, call.keywords, getattr(call.function, "args", ()))):
            calls += [leaf] if isinstance(leaf, type(call)) else []
            held += leaf.numel() if isinstance(leaf, torch.Tensor) else 0
    return held


def assert_hardly_held(model):
    matrices = [weight for name, weight in model.named_parameters() if ".1." in name and "lora" not in name]
    assert sum(map(held_values, matrices)) < 0.3 * sum(weight.numel() for weight in matrices)


SAVERS = {"bert": save_encoder, "nezha": save_encoder, "marian": save_translator, "t5": save_translator}


@pytest.mark.parametrize("from_scratch", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_neox", "opt", "mamba", *SAVERS])
def test_the_weights_are_those_of_the_whole_model(kind, from_scratch):
    source = source_of(SAVERS.get(kind, save_model)("model", kind), from_scratch=from_scratch)
    lazy = load_model(source, HOST, seed=3, lazy=True)
    assert_same(lazy, load_model(source, HOST, seed=3))
    assert_hardly_held(lazy)


def test_control_another_seed_draws_other_weights(llama):
    source = source_of(llama, from_scratch=True)
    with pytest.raises(AssertionError):
        assert_same(load_model(source, HOST, seed=4, lazy=True), load_model(source, HOST, seed=3))


@pytest.mark.parametrize("files", ["split", "pickled", "wider than the config says"])
def test_files_of_any_kind(files):
    model = tiny_model() if files.startswith("wider") else tiny_model().bfloat16()
    model.save_pretrained("model", max_shard_size="20KB" if files == "split" else "1GB")
    if files == "pickled":
        Path("model/model.safetensors").unlink()
        torch.save(model.state_dict(), "model/pytorch_model.bin")
    model.config.dtype = torch.bfloat16
    model.config.save_pretrained("model")
    assert_same(load_model(source_of("model"), HOST, lazy=True), load("model"))


def test_a_missing_or_cut_file_is_named():
    tiny_model().save_pretrained("model", max_shard_size="20KB")
    file = sorted(Path("model").glob("*.safetensors"))[1]
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(UserError, match="the weights do not load"):
        load_model(source_of("model"), HOST, lazy=True)
    file.unlink()
    with pytest.raises(UserError, match=file.name):
        load_model(source_of("model"), HOST, lazy=True)


def test_only_the_rows_that_are_asked_for_are_read(monkeypatch):
    stock = tiny_model().bfloat16()
    stock.save_pretrained("model")
    asked = []
    read_rows = weight_files._read_rows
    monkeypatch.setattr(weight_files, "_read_rows", lambda *place: asked.append(place[1:]) or read_rows(*place))
    lazy = load_model(source_of("model"), HOST, lazy=True)
    assert not asked
    name = "model.layers.1.mlp.up_proj.weight"
    assert torch.equal(read(lazy.get_parameter(name), slice(12, 24)), stock.get_parameter(name)[12:24].float())
    assert asked == [(name, slice(12, 24))]


@pytest.mark.parametrize("frozen", ["fp32", "bf16", "4bit"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_with_added_tokens_starts_as_on_the_whole_model(kind, frozen):
    source = source_of(save_model("model", kind)).grown(390)
    lora = LoraSpec(LoraOptions(rank=2, alpha=4, frozen=frozen), "CAUSAL_LM", rows=[5, 388])
    lazy, whole = (load_model(source, HOST, frozen=frozen, lazy=lazy) for lazy in (True, False))
    for model in (lazy, whole):
        adapt(model, lora, HOST, seed=1)
    assert_same(lazy, whole)
    assert_hardly_held(lazy)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"target_modules": "all-linear", "use_dora": True}),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    ],
    ids=["lora", "dora", "experts"],
)
def test_an_adapter_is_merged_as_peft_does_it(kind, settings):
    base = load(save_model("base", kind, hidden_size=64, intermediate_size=96))
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=1, init_lora_weights=False, **settings))
    theirs.save_pretrained("adapter")
    lazy = load_model(source_of("adapter"), HOST, lazy=True)
    assert_same(lazy, theirs.merge_and_unload())
    assert_hardly_held(lazy)


def test_a_change_in_place_reaches_views_and_no_earlier_copy():
    values = torch.arange(12.0).view(4, 3)
    lazy = as_lazy(values.clone())
    copy, column = lazy.clone(), lazy.T[1]
    lazy[2].mul_(-1)
    assert read(column).tolist() == [1, 4, -7, 10]
    assert torch.equal(read(copy), values)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_model_is_written_a_file_at_a_time_under_transformers_own_names(kind, monkeypatch):
    monkeypatch.setattr(weight_files, "FILE_BYTES", 1)
    source = source_of(save_model("model", kind))
    weight_files.write_weights(load_model(source, HOST, lazy=True), "bf16", Path("saved"), {})
    assert len(list(Path("saved").glob("model-0000?-of-00003.safetensors"))) == 3
    assert weight_files.unread_tensors(source_of("saved")).keys() == weight_files.unread_tensors(source).keys()
    expected = load("model")
    for weight in expected.parameters():
        weight.data = weight.data.bfloat16().float()
    assert_same(load("saved"), expected)
