"""--short-conv and --value-residual against their definitions, one token and one head at a time."""

import pytest
import torch

from fairseq_ext.nn import Stack, StackConfig


def stack_of(**options):
    torch.manual_seed(0)
    sizes = {"embed_dim": 8, "ffn_embed_dim": 12, "attention_heads": 2, "dropout": 0.0}
    return Stack(StackConfig(layers=("sf",) * 3, **sizes, **options)).double()


def derived(stack, x, causal):
    """One sentence [T, d], without padding."""
    first = None
    for sublayer in (each for layer in stack.layers for each in layer):
        h, branch = sublayer.norm(x), sublayer.branch
        if sublayer.conv is not None:
            taps = list(zip((-1, 0) if causal else (-1, 0, 1), sublayer.conv.taps, strict=True))
            h = h + torch.stack(
                [sum(w * h[t + j] for j, w in taps if 0 <= t + j < len(h)) for t in range(len(h))]
            )
        if sublayer.letter == "f":
            x = x + branch.fc2(branch.fc1(h).relu())
            continue
        q, k, v = branch.qkv(h).chunk(3, dim=1)
        first = v if first is None else first
        if branch.value_mix is not None:
            v = branch.value_mix[0] * v + branch.value_mix[1] * first
        hidden = torch.ones(len(x), len(x)).triu(1).bool() & causal
        heads = [
            (q[:, c] @ k[:, c].T / 2).masked_fill(hidden, -torch.inf).softmax(1) @ v[:, c]
            for c in (slice(0, 4), slice(4, 8))
        ]
        x = x + branch.out(torch.cat(heads, dim=1))
    return stack.norm(x)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("short_conv", "value_residual"), [(True, False), (False, True), (True, True)])
def test_values_and_gradients_follow_the_definition(causal, short_conv, value_residual):
    stack = stack_of(causal=causal, short_conv=short_conv, value_residual=value_residual)
    for weight in stack.parameters():
        weight.detach().add_(torch.randn_like(weight), alpha=0.3)
    x, direction = torch.randn(2, 2, 6, 8, dtype=torch.float64)
    padding = torch.zeros(2, 6, dtype=torch.bool)
    padding[1, slice(4, 6) if causal else slice(0, 2)] = True
    ours = stack(x, padding)[~padding]
    plain = torch.cat([derived(stack, row[~pads], causal) for row, pads in zip(x, padding, strict=True)])
    torch.testing.assert_close(ours, plain)
    gradients = (
        torch.autograd.grad(out, list(stack.parameters()), direction[~padding]) for out in (ours, plain)
    )
    torch.testing.assert_close(*gradients)


def test_taps_start_at_zero_and_the_shares_at_a_half():
    x, changed = torch.randn(2, 5, 8, dtype=torch.float64), stack_of(short_conv=True, value_residual=True)
    torch.testing.assert_close(stack_of(short_conv=True)(x), stack_of()(x))
    assert [layer[0].branch.value_mix.tolist() for layer in changed.layers] == [[0.5, 0.5]] * 3
