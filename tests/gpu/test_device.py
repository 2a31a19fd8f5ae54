"""What the other tests here rely on. On a real GPU, these show that the simulated one is like it."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from tests.gpu.support import fp32_precision, waits_for_the_device
from tests.support import flat, relative

MIXTURES = {
    "sum": lambda x: x + torch.ones(4),
    "product": lambda x: x @ torch.ones(4),
    "join with an empty tensor": lambda x: torch.cat([x, torch.zeros(0)]),
    "index_select": lambda x: x.index_select(0, torch.tensor([0])),
    "device indices": lambda x: torch.ones(4)[x.long()],
    "numpy": lambda x: x.numpy(),
    "host generator": lambda x: x.normal_(generator=torch.Generator()),
}
WAITS = {
    "item": lambda x: x[0].item(),
    "truth": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "blocking upload": lambda x: torch.ones(4).cuda(),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_the_devices_tensors_do_not_mix_with_the_hosts(name):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        MIXTURES[name](torch.ones(4, device="cuda"))


@pytest.mark.parametrize("name", WAITS)
def test_a_wait_is_counted(name):
    x = torch.ones(4, device="cuda")
    with waits_for_the_device() as places:
        WAITS[name](x)
    assert len(places) == 1


def test_work_on_the_device_and_an_upload_from_pinned_memory_are_no_wait():
    with waits_for_the_device() as places:
        x = torch.ones(4, 4).pin_memory().to("cuda", non_blocking=True).requires_grad_()
        (x @ x * torch.tensor(2.0)).sum().backward()
    assert places == []
    assert x.grad.tolist() == [[16] * 4] * 4


def test_the_device_has_its_own_generator():
    host_state = torch.get_rng_state()
    draws = []
    for _ in range(2):
        torch.cuda.manual_seed(1)
        draws.append(F.dropout(torch.ones(99, device="cuda")))
    assert torch.equal(*draws)
    assert torch.equal(torch.get_rng_state(), host_state)


def test_memory_is_counted_and_runs_out():
    before = torch.cuda.memory_allocated()
    held = torch.empty(2**16, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() == before + len(held)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[1] + 1, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(("precision", "least", "most"), [("ieee", 0, 1e-6), ("tf32", 1e-4, 1e-3)])
def test_tf32_rounds_the_inputs_of_products(precision, least, most):
    x = torch.randn(128, 128)
    with fp32_precision(precision):
        product = x.cuda() @ x.cuda()
    assert least <= relative(flat([product]), flat([x.double() @ x.double()])) < most


def test_flash_attention_aligns_its_causal_window_to_the_last_key():
    inputs = [torch.randn(tokens, 2, 8).bfloat16().float().requires_grad_() for tokens in (3, 5, 5)]
    visible = torch.tensor([[0, 1, 1, 0, 0], [0, 0, 1, 1, 0], [0, 0, 0, 1, 1]], dtype=torch.bool)
    expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in inputs), visible).transpose(0, 1)
    boundaries = torch.tensor([[0, 3], [0, 5]], dtype=torch.int32, device="cuda")
    found = varlen_attn(*(x.cuda().bfloat16() for x in inputs), *boundaries, 3, 5, window_size=(1, 0))
    gradients = [flat(torch.autograd.grad(output.square().sum(), inputs)) for output in (found, expected)]
    assert relative(flat([found]), flat([expected])) < 0.01  # A rounding or two of 2^-8.
    assert relative(*gradients) < 0.02
