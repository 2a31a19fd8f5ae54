import math

import pytest
import torch
import torch.nn.functional as F

from padless.models import devices
from padless.nn import products
from tests.support import relative

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


@pytest.fixture
def calls(monkeypatch):
    """The shapes of the products that oneDNN is given."""
    found = []
    product = products._product

    def noting(left, right, *bias):
        found.append((*left.shape, right.shape[1]))
        return product(left, right, *bias)

    monkeypatch.setattr(products, "_product", noting)
    monkeypatch.setattr(products, "BLOCK_ROWS", 200)
    torch.manual_seed(0)
    return found


def laid_out(rows, columns, layout):
    if layout == "by column":
        return torch.randn(columns, rows).T
    return torch.randn(rows, columns + 5)[:, :columns] if layout == "with gaps" else torch.randn(rows, columns)


@pytest.mark.parametrize("layout", ["by row", "by column", "with gaps"])
def test_products_equal_those_in_float64(calls, layout):
    left, right, total = laid_out(300, 250, layout), laid_out(250, 270, layout), laid_out(300, 270, layout)
    exact = left.double() @ right.double()
    start = total.double()
    with products.products_by_onednn():
        assert relative(left @ right, exact) < 1e-6
        assert relative(total.addmm_(left, right), start + exact) < 1e-6
        assert relative(total.fill_(torch.nan).addmm_(left, right, beta=0), exact) < 1e-6
        assert relative(torch.mm(left, right, out=total.fill_(torch.nan)), exact) < 1e-6
    assert sum(map(math.prod, calls)) == 4 * 300 * 250 * 270


def test_a_linear_layer_takes_them_both_ways_and_only_meanwhile(calls):
    tensors = [torch.randn(shape, requires_grad=True) for shape in ((2, 150, 250), (270, 250), (270,))]

    def gradients(dtype):
        return torch.autograd.grad(F.linear(*(tensor.to(dtype) for tensor in tensors)).square().sum(), tensors)

    with products.products_by_onednn():
        for ours, exact in zip(gradients(torch.float32), gradients(torch.float64), strict=True):
            assert relative(ours, exact) < 1e-6
    gradients(torch.float32)
    assert sorted(map(sorted, calls)) == [[250, 270, 300]] * 3


def test_other_calls_are_left_to_torch(calls):
    left, right, total = torch.randn(300, 250), torch.randn(250, 270), torch.randn(300, 270)

    def results():
        resized = torch.mm(left, right, out=torch.empty(0))
        return left[:8] @ right, torch.addmm(total, left, right), total.clone().addmm_(left, right, alpha=2), resized

    with products.products_by_onednn():
        within = results()
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            left @ total
    assert all(map(torch.equal, within, results()))
    assert not calls


@pytest.mark.parametrize(("is_amd", "is_enabled", "count"), [(True, True, 1), (True, False, 0), (False, True, 0)])
def test_a_run_takes_them_on_amds_processors(calls, monkeypatch, is_amd, is_enabled, count):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"sse4a": is_amd})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.backends.mkl, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", is_enabled)
    with devices.borrowed(devices.HOST):
        torch.ones(300, 300) @ torch.ones(300, 300)
    assert len(calls) == count
