"""Each fast path against the plain formula."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from fairseq_ext.nn import DynamicConvolution, fused_label_smoothed_loss
from fairseq_ext.nn.connections.history import PlainHistory, ScalarHistory
from fairseq_ext.nn.ops import softmax
from fairseq_ext.nn.ops.dropout import Dropout, Mask, SentenceDropout
from fairseq_ext.nn.sublayers import attention
from fairseq_ext.nn.sublayers.delight import GroupLinear


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_same(fast, plain, inputs, **tolerance):
    """Equal values, and equal gradients under one random projection."""
    torch.testing.assert_close(fast, plain, **tolerance)
    direction = torch.randn_like(plain)
    gradients = [torch.autograd.grad(out, inputs, direction, retain_graph=True) for out in (fast, plain)]
    torch.testing.assert_close(*gradients, **tolerance)


@pytest.mark.parametrize("window", [1, 3, 6])
@pytest.mark.parametrize("last_row", [5, 3])
def test_scalar_history(window, last_row):
    weights, x = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(6, 6), (2, 3, 4)]
    )

    def through(history):
        rows = [history.push(x)]
        for _ in range(5):
            rows.append(history.push(rows[-1].sin()))
        return rows[last_row]

    fast, plain = through(ScalarHistory(weights, window)), through(PlainHistory(weights[..., None], window))
    assert_same(fast, plain, [weights, x])
    assert_same(fast, plain, [weights, x])  # a second backward pass starts afresh


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("tokens", [1, 256, 700])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.3)])
def test_fused_loss(smoothing, tokens, dtype, error):
    from fairseq.criterions.label_smoothed_cross_entropy import label_smoothed_nll_loss

    features, weight = (torch.randn(rows, 16).to(dtype).requires_grad_() for rows in (tokens, 50))
    targets = torch.randint(50, (tokens,))
    loss, nll = fused_label_smoothed_loss(features, weight, targets, smoothing)
    expected = label_smoothed_nll_loss(F.linear(features, weight).float().log_softmax(-1), targets, smoothing)
    assert_same(loss, expected[0], [features, weight], atol=error, rtol=error / 10)
    tolerance = {"rtol": 1e-3, "atol": 0.02} if dtype == torch.bfloat16 else {}
    torch.testing.assert_close(nll, expected[1].detach(), **tolerance)
    with torch.no_grad():
        torch.testing.assert_close(
            fused_label_smoothed_loss(features, weight, targets, smoothing), (loss, nll), **tolerance
        )


def test_fused_loss_survives_a_hopeless_target():
    features, weight = torch.tensor([[200.0]], requires_grad=True), torch.tensor([[1.0], [-1.0]])
    assert fused_label_smoothed_loss(features, weight, torch.tensor([1]), 0.0)[0] == 400


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_loss_never_holds_all_logits(dtype):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            self.size = max(self.size, out.numel() if torch.is_tensor(out) else 0)
            return out

    features, weight = (torch.randn(rows, 8).to(dtype).requires_grad_() for rows in (2048, 500))
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
    with Largest() as largest, hooks:
        fused_label_smoothed_loss(features, weight, torch.randint(500, (2048,)), 0.1)[0].backward()
    assert max(largest.size, sum(saved)) <= 2048 * 500 / 8


@pytest.mark.parametrize("p", [0.001, 0.1, 0.3, 0.999])
def test_dropout_has_its_exact_rate(p):
    dropped = 1 - torch.stack([Mask(ones := torch.ones(1001), p)(ones) for _ in range(2000)])
    assert dropped.mean().item() == pytest.approx(p, abs=min(1e-3, p / 5))
    assert dropped[:, 0].mean().item() == pytest.approx(p, abs=0.04)


@pytest.mark.parametrize("keys", [None, np.arange(64)])
def test_dropout_masks_of_rows_and_of_calls_are_uncorrelated(keys):
    masks = torch.stack(
        [Mask(ones := torch.ones(64, 48), 0.3, keys)(ones) for _ in range(400)]
    )  # [calls, rows, channels]
    for axis in range(3):
        series = masks.movedim(axis, 0).flatten(1)
        assert (series.corrcoef() - torch.eye(len(series))).abs().max() < 6 / math.sqrt(series.size(1))


def test_dropout_forms_equal_a_plain_mask():
    x, residual = (torch.randn(7, 33, requires_grad=True) for _ in range(2))
    dropout = Dropout(0.3)

    def seeded(function, *args):
        torch.manual_seed(5)
        return function(*args)

    mask = seeded(Mask, x, 0.3)(torch.ones_like(x)) / 0.7
    assert_same(seeded(dropout, x), x * mask, [x])
    assert_same(seeded(dropout.add, x, residual, 0.5), residual + 0.5 * x * mask, [x, residual])
    assert_same(seeded(dropout.after_relu_, x.clone()), x.relu() * mask, [x])
    assert not torch.equal(dropout(x), dropout(x))
    assert dropout.eval()(x) is x


def test_sentence_dropout_shares_its_mask_over_positions():
    out = SentenceDropout(0.5)(torch.ones(4, 6, 32))
    assert torch.equal(out, out[:, :1].expand_as(out))
    assert out.unique().tolist() == [0, 2]
    assert not torch.equal(out[0], out[1])


@pytest.mark.parametrize("size", [1, 7, 15, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_softmax_over_short_rows(size, dtype, monkeypatch):
    monkeypatch.setattr(softmax, "LANES", 16)
    logits = (5 * torch.randn(50, 4, size)).to(dtype).requires_grad_()
    masked = logits.masked_fill(torch.arange(size) % 3 == 2, -math.inf)
    assert_same(softmax.softmax(masked), masked.softmax(-1), [logits])


@pytest.mark.parametrize("length", [3, attention.SHORT_QUERY + 1])
@pytest.mark.parametrize("causal", [False, True])
def test_attention(length, causal):
    q, k, v = inputs = [torch.randn(2, 3, length, 8, requires_grad=True) for _ in range(3)]
    bias = None if causal else torch.tensor([0.0] * (length - 1) + [-math.inf]).expand(2, 1, 1, -1)
    hidden = torch.ones(length, length).triu(1).bool() if causal else bias.isinf()
    plain = (q @ k.mT / math.sqrt(8)).masked_fill(hidden, -math.inf).softmax(-1) @ v
    assert_same(
        attention.attend(q, k, v, bias, causal, Dropout(0), q.size(3) ** -0.5),
        plain.transpose(1, 2).flatten(2),
        inputs,
    )


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [1, 4, 12])
def test_convolution_follows_its_formula(causal, length):
    conv, x = DynamicConvolution(8, 2, 9, causal=causal), torch.randn(2, length, 8, requires_grad=True)
    for parameter in conv.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    value, gate = conv.glu(x).chunk(2, -1)
    v, offsets = value * gate.sigmoid(), range(-8, 1) if causal else range(-4, 5)
    rows = []
    for t in range(length):
        near = [(j, v[:, t + offset]) for j, offset in enumerate(offsets) if 0 <= t + offset < length]
        summary = conv.pointwise(sum(conv.depthwise[j] * entry for j, entry in near))
        taps = conv.kernels(summary).view(2, 2, 9).softmax(-1).repeat_interleave(4, dim=1)
        rows.append(sum(taps[..., j] * entry for j, entry in near))
    assert_same(conv(x), conv.out(torch.stack(rows, 1)), [x, *conv.parameters()], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("shuffle", [False, True])
def test_group_linear_equals_mixing_then_projecting(shuffle):
    layer, u, y = GroupLinear(20, 12, 4, shuffle), torch.randn(5, 8), torch.randn(5, 12, requires_grad=True)
    mixed = [torch.cat(pair, 1) for pair in zip(u.chunk(4, 1), y.chunk(4, 1), strict=True)]
    groups = [chunk @ layer.weight[j] + layer.bias[j] for j, chunk in enumerate(mixed)]
    plain = torch.stack(groups, 2 if shuffle else 1).flatten(1)
    assert_same(layer(u, y), plain, [y, layer.weight, layer.bias])
