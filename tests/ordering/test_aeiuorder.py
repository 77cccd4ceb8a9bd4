"""The orders themselves, on models in memory."""

import itertools
import random

import pytest
import torch

from fairseq_ext.ordering import spectral_metrics
from fairseq_ext.ordering.aeiuorder import METRICS, AeiuConfig, AeiuOrder, describe, greedy, mirrored, total
from fairseq_ext.utils.errors import UserError
from tests.helpers import SMALL, build, perturbed

PLAIN = "dlcl_transformer_tiny --encoder-layers 3 --decoder-layers 3"
DELIGHT = "delight_transformer_tiny --encoder-layers 4 --decoder-layers 4"
FAMILIES = [
    PLAIN,
    DELIGHT,
    "macaron_transformer_tiny --encoder-layers 2",
    "sandwich_transformer_lm_tiny",
    "deep_transformer_tiny --encoder-pattern cfcfsf --encoder-kernel-size 3",
]


def small(flags):
    return perturbed(build(f"--arch {flags} {'--decoder-embed-dim 32' if '_lm' in flags else SMALL}"))


def reorder(flags, **options):
    """The weights before and after, the event, and the order that made it."""
    model = small(flags)
    weights = model.state_dict()
    before = {name: tensor.clone() for name, tensor in weights.items()}
    order = AeiuOrder(model.stacks(), AeiuConfig(**options))
    event = order.plan(weights, 1)
    order.apply(event, [weights])
    return before, weights, event, order


def inverse(event):
    def undo(order):
        return [order.index(position) + 1 for position in sorted(order)]

    return {
        "stacks": {
            side: {"permutations": {kind: undo(order) for kind, order in stack["permutations"].items()}}
            for side, stack in event["stacks"].items()
        }
    }


def test_a_worked_example():
    scores = {1: -4, 2: -2.5, 3: -3}
    assert greedy(scores, 3, [[1, 2, 3]], best_last=False) == [2, 3, 1]
    assert (total(scores, [1, 2, 3], False), total(scores, [2, 3, 1], False)) == (-20, -17.5)
    assert mirrored([2, 3, 1]) == [3, 1, 2]


@pytest.mark.parametrize("best_last", [False, True])
def test_greedy_equals_brute_force(best_last):
    draw = random.Random(0)
    for _ in range(60):
        positions = range(1, draw.randint(2, 6) + 1)
        scores = {j: draw.randint(-4, 0) for j in positions}  # with ties
        shapes = {j: draw.choice("aab") for j in positions}
        groups = [[j for j in positions if shapes[j] == shape] for shape in "ab"]
        allowed = [
            list(order)
            for order in itertools.permutations(positions)
            if all(shapes[j] == shapes[old] for j, old in enumerate(order, 1))
        ]
        # Of equal totals max takes the first, which keeps ties in their old order.
        best = max(allowed, key=lambda order: total(scores, order, best_last))
        assert greedy(scores, len(positions), groups, best_last) == best


@pytest.mark.parametrize("granularity", ["matrix", "sublayer", "layer"])
@pytest.mark.parametrize("flags", FAMILIES)
def test_it_is_idempotent_and_invertible(flags, granularity):
    before, after, event, order = reorder(flags, granularity=granularity)
    for side, again in order.plan(after, 2)["stacks"].items():
        first = event["stacks"][side]
        assert again["moved"] == 0
        assert again["total_before"] == pytest.approx(first["total_after"])
        assert first["total_after"] >= first["total_before"]
    order.apply(inverse(event), [after])
    torch.testing.assert_close(dict(after), before, rtol=0, atol=0)


@pytest.mark.parametrize("direction", ["best-first", "best-last"])
@pytest.mark.parametrize("metric", METRICS)
def test_keys_end_up_sorted_and_the_decoder_the_other_way(metric, direction):
    _, after, _, _ = reorder(PLAIN, metric=metric, direction=direction)
    for side in "encoder", "decoder":
        keys = [after[f"{side}.stack.layers.{layer}.0.branch.qkv.weight"][32:64] for layer in range(3)]
        values = [
            getattr(spectral_metrics(k, mp_fit=metric[:2] == "mp", randomize=True), metric) for k in keys
        ]
        rising = (metric != "rand_distance") ^ (direction == "best-last") ^ (side == "decoder")
        assert values == sorted(values, reverse=not rising)


def test_a_matrix_takes_its_bias_and_nothing_else():
    before, after, event, _ = reorder(PLAIN)
    orders = event["stacks"]["encoder"]["permutations"]
    assert len({tuple(orders[f"s.{part}"]) for part in "qkv"}) > 1
    name = "encoder.stack.layers.{}.0.branch.qkv.{}".format
    for (index, part), tensor in itertools.product(enumerate("qkv"), ("weight", "bias")):
        for new, old in enumerate(orders[f"s.{part}"]):
            assert (
                after[name(new, tensor)].chunk(3)[index].equal(before[name(old - 1, tensor)].chunk(3)[index])
            )
    assert all(after[key].equal(before[key]) for key in before if ".branch." not in key)


def test_a_layer_moves_whole():
    before, after, event, _ = reorder(PLAIN, granularity="layer", direction="best-last", decoder="none")
    order = event["stacks"]["encoder"]["permutations"]["layer"]
    assert order != [1, 2, 3]
    for key in before:
        words = key.split(".")
        if key.startswith("encoder.stack.layers."):
            words[3] = str(order[int(words[3])] - 1)
        assert after[key].equal(before[".".join(words)])


@pytest.mark.parametrize(("rule", "image"), [("same", list), ("mirror", mirrored)])
def test_the_decoder_can_follow_the_encoder(rule, image):
    encoder, decoder = (stack["permutations"] for stack in reorder(PLAIN, decoder=rule)[2]["stacks"].values())
    assert decoder == {kind: image(encoder[kind.replace("x.", "s.")]) for kind in decoder}
    assert len(decoder) == 10


def test_the_random_order_depends_on_its_seed_alone():
    def orders(flags, seed):
        return reorder(flags, direction="random", seed=seed)[2]["stacks"]["encoder"]["permutations"]

    assert orders(PLAIN, 1) == orders(f"{PLAIN} --encoder-connection residual", 1) != orders(PLAIN, 2)


def test_it_says_what_could_not_move():
    event = reorder(DELIGHT, granularity="sublayer")[2]
    assert event["stacks"]["encoder"]["immovable"] == {"d": [4]}  # the only block of depth 3
    assert any(line.split()[0] == "d" and "cannot move" in line for line in describe(event))
    assert reorder(FAMILIES[-1])[2]["stacks"]["encoder"]["immovable"]["c.kernels"] == [1, 2]  # 6 rows


@pytest.mark.parametrize(
    ("flags", "options", "words"),
    [
        ("dlcl_transformer_tiny", {"decoder": "same"}, "equal depths"),
        (DELIGHT, {"decoder": "mirror", "granularity": "layer"}, "unequal shapes"),
        ("deep_transformer_lm_tiny", {"decoder": "none"}, "two stacks"),
        ("deep_transformer_lm_tiny --decoder-layers 1", {}, "deeper model"),
        (PLAIN, {"metric": "beta"}, "one of alpha"),
    ],
)
def test_refusals(flags, options, words):
    with pytest.raises(UserError, match=words):
        reorder(flags, **options)


def test_a_failed_fit_names_its_matrix():
    _, weights, _, order = reorder(PLAIN)
    weights["decoder.stack.layers.1.1.branch.kv.weight"][32:] = 0
    with pytest.raises(UserError, match=r"layers\.1\.1\.branch\.kv\.weight \(x\.v\)"):
        order.plan(weights, 1)
