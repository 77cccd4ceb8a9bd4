"""Packed and joined batches give the loss and the gradients of padded ones."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fairseq_ext.nn.packing import Packed
from fairseq_ext.plugin.criterion import FusedLabelSmoothedCrossEntropy
from fairseq_ext.training.passes import as_pass
from tests.helpers import NO_DROPOUT, PAD, SMALL, build, perturbed, sentences
from tests.models.test_contract import CASES
from tests.training.helpers import MODEL, assert_same_weights, last, traced

TASK = SimpleNamespace(target_dictionary=SimpleNamespace(pad=lambda: PAD))


def batch(sources, targets, seed):
    previous = sentences(targets, left=False, seed=seed)
    inputs = {
        "src_tokens": sentences(sources, True, seed),
        "src_lengths": None,
        "prev_output_tokens": previous,
    }
    target = torch.where(previous == PAD, PAD, previous.roll(1, 0).clamp_min(4))
    return {"net_input": inputs, "target": target, "ntokens": sum(targets)}


BATCHES = {0: batch([11, 4, 1], [5, 19, 2], 1), 3: batch([40, 2], [3, 35], 2), 4: batch([3] * 9, [4] * 9, 3)}


def summed(model, samples, **options):
    """The logged sums of these passes, and the gradients."""
    criterion, logs = FusedLabelSmoothedCrossEntropy(TASK, False, 0.1, **options), []
    model.zero_grad()
    for sample in samples:
        torch.manual_seed(7)
        loss, _, log = criterion(model, sample)
        loss.backward()
        logs.append(log)
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {name: float(sum(log[name] for log in logs)) for name in logs[0]}, grads


def assert_same(one, other):
    assert one[0] == pytest.approx(other[0], rel=1e-4, abs=1e-6)
    torch.testing.assert_close(
        one[1], other[1], rtol=2e-3, atol=2e-4 * max(each.abs().max() for each in one[1].values())
    )


@pytest.mark.sampled(5)
@pytest.mark.parametrize("flags", CASES.values(), ids=CASES)
def test_every_model_computes_the_same_when_packed(flags):
    model = perturbed(build(flags))
    assert model.packs
    assert_same(summed(model, [as_pass(BATCHES)]), summed(model, BATCHES.values()))


@pytest.mark.parametrize("options", [{"ignore_prefix_size": 1}, {"consistency": "rdrop"}])
def test_the_criterions_options_hold(options):
    model = perturbed(build(f"--arch fast_transformer_tiny {SMALL} {NO_DROPOUT}")).train()
    assert_same(summed(model, [as_pass(BATCHES)], **options), summed(model, BATCHES.values(), **options))


@pytest.mark.parametrize("options", [{}, {"consistency": "rdrop"}])
@pytest.mark.parametrize("flags", ["", "--checkpoint-activations --gated-ffn --short-conv --value-residual"])
def test_dropout_does_not_depend_on_which_batches_share_a_pass(flags, options):
    model = perturbed(
        build(f"--arch fast_transformer_tiny {SMALL} --dropout 0.3 --activation-dropout 0.2 {flags}")
    ).train()
    joined = summed(model, [as_pass(BATCHES)], **options)
    assert_same(joined, summed(model, [as_pass({place: each}) for place, each in BATCHES.items()], **options))
    moved = summed(model, [as_pass({place + 1: each for place, each in BATCHES.items()})], **options)
    assert moved[0]["loss"] != pytest.approx(joined[0]["loss"], rel=1e-4)
    assert joined[0].get("kl", 1) > 0.1


def test_bfloat16_products_stay_close():
    model = perturbed(
        build(f"--arch fast_transformer_tiny {SMALL} {NO_DROPOUT} --short-conv --value-residual")
    ).train()
    with torch.autocast("cpu", torch.bfloat16):
        rounded = summed(model, [as_pass(BATCHES)])
    exact = summed(model, BATCHES.values())
    assert rounded[0] == pytest.approx(exact[0], rel=2e-3)
    ours, theirs = (torch.cat([each.flatten() for each in grads.values()]) for _, grads in (rounded, exact))
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.fixture(params=[8, 32])
def either_cpu(request, monkeypatch):
    monkeypatch.setattr("fairseq_ext.nn.packing._ROW_STEP", request.param)


@pytest.mark.parametrize("seed", range(20))
def test_each_token_has_a_slot_of_its_own_in_its_sentences_row(seed, either_cpu):
    chance = random.Random(seed)
    count, longest = chance.randint(1, 60), chance.choice([1, 8, 32, 100])
    sides = [sentences([chance.randint(1, longest) for _ in range(count)], left) for left in (True, False)]
    packed, rows = Packed([sides[0]], [sides[1]], [0]), []
    for packing, tokens in zip((packed.source, packed.target), sides, strict=True):
        larger = max(packed.source.count, packed.target.count)
        assert packing.count == (tokens != PAD).sum() < packing.size <= packing.count + larger / 8 + 16
        numbers = torch.arange(packing.size).float().view(1, -1, 1, 1, 1)
        (slots,) = packing.to_rows(numbers)
        assert packing.to_tokens(slots).flatten()[: packing.count].tolist() == list(range(packing.count))
        rows.append([set(packing.sentences[row.long().flatten()].tolist()) - {count} for row in slots])
        assert sum(map(len, rows[-1])) == count
    assert rows[0] == rows[1]


def test_rows_of_short_sentences_are_nearly_full(either_cpu):
    lengths = np.random.default_rng(0).integers(4, 14, 250).tolist()
    packing = Packed([sentences(lengths, True)], [sentences(lengths, False)], [0]).source
    assert packing.count > 0.8 * packing.rows * packing.length


@pytest.mark.parametrize("flags", ["", "--attention-dropout 0.2"])
def test_joining_changes_no_update(toy_data, tmp_path, flags):
    flags = f"{MODEL} {flags} --adam-eps 1e-4 --max-tokens 100 --update-freq 3 --disable-validation"
    alone, joined = (traced(toy_data, tmp_path / count, f"{flags} --join-batches {count}") for count in "12")
    assert [loss for _, loss, _ in joined] == pytest.approx([loss for _, loss, _ in alone], abs=2e-3)
    assert_same_weights(last(tmp_path / "1"), last(tmp_path / "2"), tolerance=2e-4)
