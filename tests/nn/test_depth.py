"""Block-wise DLCL and growth, against their formulas."""

import pytest
import torch

from fairseq_ext.nn import DlclConfig, Stack, StackConfig
from fairseq_ext.nn.context import Context
from fairseq_ext.nn.growth import resized
from tests.helpers import perturbed


def stack(layers, block, pre_norm=True, **dlcl):
    torch.manual_seed(0)
    config = StackConfig(
        layers=("sf",) * layers,
        connection="dlcl",
        normalize_before=pre_norm,
        embed_dim=8,
        ffn_embed_dim=8,
        attention_heads=2,
        dlcl=DlclConfig(history_block_size=block, **dlcl),
    )
    return Stack(config)


def by_formula(model, x, block):
    weight, norms, pre_norm = (
        model.connection.weight[..., 0],
        model.connection.norms,
        model.config.normalize_before,
    )
    z = [x]
    x = weight[0, 0] * x
    for b, start in enumerate(range(0, len(model.layers), block), start=1):
        for layer in model.layers[start : start + block]:
            x = layer(x, Context())
        z.append(norms[b](x) if pre_norm else x)
        x = sum(weight[b, k] * z[k] for k in range(b + 1))
        x = x if pre_norm else norms[b](x)
    return model.norm(x)


@pytest.mark.parametrize("pre_norm", [True, False])
@pytest.mark.parametrize(("layers", "block"), [(6, 2), (7, 3), (2, 5), (3, 1)])
def test_blocks_follow_the_formula_forward_and_backward(layers, block, pre_norm):
    model = perturbed(stack(layers, block, pre_norm)).double()
    x, probe = torch.randn(2, 2, 5, 8, dtype=torch.float64)
    ours, plain = model(x), by_formula(model, x, block)
    torch.testing.assert_close(ours, plain)
    gradients = [torch.autograd.grad((y * probe).sum(), list(model.parameters())) for y in (ours, plain)]
    torch.testing.assert_close(*gradients)


def test_mixing_weights_are_shown_by_layer():
    third = 1 / 3
    expected = [[1, 0, 0, 0], [0, 1, 0, 0], [0.5, 0, 0.5, 0], [third, 0, third, third]]
    torch.testing.assert_close(stack(3, 2).connection.mixing_weights()[..., 0], torch.tensor(expected))


def test_growth_copies_the_top_and_adds_a_uniform_row():
    old = perturbed(stack(4, 2))
    new = resized(old, ("sf",) * 6)
    for index, source in enumerate([0, 1, 2, 3, 2, 3]):
        torch.testing.assert_close(
            new.layers[index].state_dict(), old.layers[source].state_dict(), rtol=0, atol=0
        )
    assert len({parameter.data_ptr() for parameter in new.parameters()}) == len(list(new.parameters()))
    assert torch.equal(new.connection.weight[:3, :3], old.connection.weight)
    assert new.connection.weight[3].flatten().tolist() == [0.25] * 4
    assert torch.equal(new.connection.norms[2].weight, old.connection.norms[2].weight)
    assert new.connection.norms[3].weight.tolist() == [1] * 8
    assert new.connection.norms[3].bias.tolist() == [0] * 8
    assert torch.equal(new.norm.bias, old.norm.bias)
