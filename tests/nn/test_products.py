"""Products that are split between two libraries equal torch's own."""

import contextlib
import random

import pytest
import torch
from torch.nn import functional as F

from fairseq_ext.nn.losses.cross_entropy import fused_label_smoothed_loss, plain_loss
from fairseq_ext.nn.ops import products
from fairseq_ext.nn.ops.orthogonal import orthogonalize


@pytest.fixture(autouse=True)
def always(monkeypatch):
    """On other CPUs the rows are split alike, but one library takes both parts."""
    if not products.onednn_is_faster():
        monkeypatch.setattr(products, "onednn_is_faster", lambda: True)
        for module in "products", "orthogonal":
            monkeypatch.setattr(f"fairseq_ext.nn.ops.{module}.through_onednn", contextlib.nullcontext)
    monkeypatch.setattr(products, "LEAST_WORK", 1)
    torch.manual_seed(0)


def assert_as_float64(function, plain, *inputs):
    """The value and all gradients, far closer than bfloat16 could be."""
    results = []
    for compute, dtype in (function, torch.float32), (plain, torch.float64):
        own = [each.to(dtype).detach().requires_grad_() for each in inputs]
        value = compute(*own)
        results.append([value, *torch.autograd.grad(value.sin().sum(), own)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()


def test_linear_and_its_gradients():
    chance = random.Random(0)
    for shape in (3,), (32,), (5, 13), (2, 3, 50), (1000,):
        inputs, outputs = chance.randint(20, 70), chance.randint(20, 70)
        x, weight = torch.randn(inputs, *shape).movedim(0, -1), torch.randn(outputs, inputs) / 5
        assert_as_float64(products.linear, F.linear, x, weight)
        assert_as_float64(products.linear, F.linear, x, weight, bias := torch.randn(outputs))
        with torch.no_grad():
            torch.testing.assert_close(products.linear(x, weight, bias), F.linear(x, weight, bias))


def test_what_was_in_the_output_does_not_matter():
    a, b, out = torch.randn(70, 40), torch.randn(40, 40), torch.full((70, 40), torch.nan)
    torch.testing.assert_close(products.multiply(a, b, out), a @ b)
    torch.testing.assert_close(products.sum_outer(a, a, b.fill_(torch.nan)), a.T @ a, atol=1e-4, rtol=0)


def test_second_derivatives_and_function_transforms():
    def penalty(linear):
        def of(x, weight):
            (grad,) = torch.autograd.grad(linear(x, weight).tanh().sum(), x, create_graph=True)
            return grad.square()

        return of

    x, weight = torch.randn(40, 30), torch.randn(30, 30) / 5
    assert_as_float64(penalty(products.linear), penalty(F.linear), x, weight)
    torch.testing.assert_close(torch.vmap(products.linear, (0, None))(x[None], weight)[0], x @ weight.T)


def test_the_fused_loss():
    targets = torch.randint(90, (300,))
    assert_as_float64(
        lambda x, weight: fused_label_smoothed_loss(x, weight, targets, 0.1)[0] / 300,
        lambda x, weight: plain_loss(x, weight, targets, 0.1)[0] / 300,
        torch.randn(300, 40),
        torch.randn(90, 40) / 5,
    )


def test_muon_keeps_float32():
    matrices = torch.randn(3, 64, 160)
    assert (orthogonalize(matrices) - orthogonalize(matrices.double())).abs().max() < 1e-4


def test_torch_is_left_as_it_was():
    products.linear(torch.randn(64, 64), torch.randn(64, 64))
    assert torch.get_float32_matmul_precision() == "highest"


def test_few_shapes_are_compiled():
    rounded = {rows: products._round_rows(rows) for rows in range(256, 8192)}
    assert len(set(rounded.values())) == 40
    assert all(8 / 9 * rows <= own <= rows for rows, own in rounded.items())
