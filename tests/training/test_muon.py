"""`--optimizer fused_muon`, and what else changes an update: Admin's profile and the consistency losses."""

import copy
import json
import math
import re

import pytest
import torch
from omegaconf import OmegaConf

from fairseq_ext.checkpoints import store
from fairseq_ext.nn.ops.orthogonal import STEPS, coefficients, orthogonalize
from fairseq_ext.training.optimizers.adam import FusedAdam
from fairseq_ext.training.optimizers.muon import FusedMuon, FusedMuonConfig, mark_matrices
from fairseq_ext.utils.errors import UserError
from tests.helpers import SMALL, build, train
from tests.training.helpers import FAST, LAYERS, MODEL, assert_same_run, last, traced

MUON = f"{MODEL} --optimizer fused_muon --disable-validation"


def plain_newton_schulz(u, steps=STEPS):
    x = u.double().T if u.size(0) > u.size(1) else u.double()
    x = x / (1.02 * (x @ x.T).norm().sqrt() + 1e-7)
    for first, second, third in coefficients(steps):
        a = x @ x.T
        x = first * x + (second * a + third * a @ a) @ x
    return (x.T if u.size(0) > u.size(1) else x).float()


@pytest.mark.parametrize("shape", [(32, 32), (32, 40), (32, 128), (128, 32), (1, 9)])
@pytest.mark.parametrize("steps", [1, 3, 5])
def test_orthogonalisation_is_the_plain_iteration_even_at_low_rank(shape, steps):
    torch.manual_seed(0)
    matrices = torch.randn(3, *shape)
    matrices[1] = matrices[1, :1].expand(shape) + 0.01 * matrices[1]
    matrices[2] = 0
    expected = torch.stack([plain_newton_schulz(each, steps) for each in matrices])
    torch.testing.assert_close(orthogonalize(matrices, steps), expected, atol=2e-3, rtol=0)
    rounded = orthogonalize(matrices.bfloat16(), steps).float()
    assert torch.linalg.svdvals(rounded).max() < 1.3
    assert (rounded * matrices).sum() >= 0.65 * torch.linalg.svdvals(matrices).sum() * (steps > 1)


@pytest.mark.parametrize(("steps", "least"), [(1, 0.16), (2, 0.04), (3, 0.01), (4, 0.0024), (6, 0.0024)])
def test_singular_values_end_near_one(steps, least):
    values = torch.linspace(least, 1, 20_000, dtype=torch.float64)
    for a, b, c in coefficients(steps):
        values = a * values + b * values**3 + c * values**5
    assert values.min() > 0.66 and values.max() < 1.24


@pytest.mark.parametrize("batch_elements", [1, 1 << 20])
def test_three_steps_follow_the_formula_matrix_by_matrix(monkeypatch, batch_elements):
    monkeypatch.setattr("fairseq_ext.training.optimizers.muon._CPU_BATCH_ELEMENTS", batch_elements)
    model = build(
        f"--arch dlcl_transformer_tiny {SMALL} --encoder-pattern sfcd "
        "--encoder-positions relative --delight-enc-max-groups 2"
    )
    plain, lr, decay = copy.deepcopy(model), 0.01, 0.1
    cfg = OmegaConf.structured(FusedMuonConfig(lr=[lr], weight_decay=decay, tpu=False))
    mark_matrices(model)
    ours = FusedMuon(cfg, model.parameters())
    matrices, rest = {}, []
    for name, weight in plain.named_parameters():
        if ".branch." in name and name.endswith(".weight") and weight.dim() > 1:
            blocks = {"qkv": 3, "kv": 2, "glu": 2}.get(name.split(".")[-2], 1)
            matrices[weight] = (
                (weight.data.unbind() if weight.dim() == 3 else weight.data.chunk(blocks)),
                torch.zeros_like(weight),
            )
        else:
            rest.append(weight)
    assert any(weight.dim() == 3 for weight in matrices) and sum(weight.dim() > 1 for weight in rest) >= 5
    adam = FusedAdam(cfg, rest)
    for _ in range(3):
        for mine, other in zip(model.parameters(), plain.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        ours.step()
        adam.step()
        for weight, (parts, momentum) in matrices.items():
            momentum.copy_(0.95 * momentum + 0.05 * weight.grad)
            directions = (0.05 * weight.grad + 0.95 * momentum).view(len(parts), *parts[0].shape)
            for part, direction in zip(parts, directions, strict=True):
                part.copy_(
                    (1 - lr * decay) * part
                    - lr * 0.2 * math.sqrt(max(part.shape)) * plain_newton_schulz(direction)
                )
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=2e-5, rtol=0)


def test_the_output_matrices_of_a_deep_stack_share_a_step():
    def moves(depth):
        torch.manual_seed(0)
        model = build(f"--arch lean_transformer_tiny {SMALL} --encoder-layers 8 --decoder-layers 1")
        before = copy.deepcopy(model.state_dict())
        mark_matrices(model)
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        cfg = OmegaConf.structured(FusedMuonConfig(lr=[0.01], muon_depth=depth, tpu=False))
        FusedMuon(cfg, model.parameters()).step()
        return {name: weight - before[name] for name, weight in model.named_parameters()}

    whole = moves(0)
    outputs = [name for name in whole if re.fullmatch(r"encoder.*\.(out|fc2)\.weight", name)]
    assert len(outputs) == 16
    torch.testing.assert_close(
        moves(2), whole | {name: whole[name] / 4 for name in outputs}, atol=1e-6, rtol=0
    )


@pytest.mark.parametrize(
    "flags",
    [
        "--encoder-layers 4 --grow-by 2 --grow-at 1 --aeiu-order-at 3 --consistency rdrop",
        pytest.param("--bf16 --max-tokens 100", marks=pytest.mark.slow),
        pytest.param("--fp16 --fp16-init-scale 1 --max-tokens 100", marks=pytest.mark.slow),
    ],
)
def test_it_resumes_bit_for_bit(toy_data, tmp_path, flags):
    losses = [loss for _, loss, _ in traced(toy_data, tmp_path / "whole", f"{MUON} {flags} --max-update 5")]
    assert losses[-1] < losses[0]
    for updates in 2, 5:
        traced(toy_data, tmp_path / "broken", f"{MUON} {flags} --max-update {updates}")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_grown_layers_are_muons_too(toy_data, tmp_path):
    state = store.load(
        train(toy_data, tmp_path, f"{MUON} --encoder-layers 4 --grow-by 2 --grow-at 1 --max-update 2")
    )
    without_adam = [each for each in state.optimizer_state["state"].values() if "exp_avg_sq" not in each]
    assert len(without_adam) == 4 * 4 + 7


def test_its_momentum_moves_with_a_reordering(toy_data, tmp_path, cli):
    path = train(toy_data, tmp_path, f"{MUON} --encoder-layers 4")
    done = cli("reorder", path, "--output", tmp_path / "moved.pt", "--direction", "random", "--json")
    order = json.loads(done.out)["stacks"]["encoder"]["permutations"]["f.fc1"]
    before, after = (
        [
            each["exp_avg"]
            for _, each in sorted(store.load(file).optimizer_state["state"].items())
            if each["exp_avg"].shape == (48, 32)
        ][:4]
        for file in (path, tmp_path / "moved.pt")
    )
    assert order != [1, 2, 3, 4]
    torch.testing.assert_close(after, [before[old - 1] for old in order], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"--arch transformer {LAYERS} {FAST} --optimizer fused_muon", "architecture of fairseq-ext"),
        (f"{MUON} --memory-efficient-bf16", "float32"),
        (f"{MUON} --muon-momentum 1", "--muon-momentum"),
        (f"--arch transformer {LAYERS} {FAST} --consistency simcut", "architecture of fairseq-ext"),
        (f"{MODEL} --consistency-weight 2", "without --consistency"),
        (f"{MODEL} --consistency rdrop --dropout 0 --max-update 1", "without dropout"),
    ],
)
def test_what_cannot_work_is_refused(toy_data, tmp_path, flags, words):
    with pytest.raises(UserError, match=words):
        train(toy_data, tmp_path, flags)


def test_a_consistency_loss_logs_one_pass_and_validates_plainly(toy_data, tmp_path):
    still = f"{MODEL} --dropout 1e-9 --max-update 1 --lr 0"  # R-Drop is refused without any
    losses = [
        traced(toy_data, tmp_path / kind, f"{still} --consistency {kind}")[0][1]
        for kind in ("none", "rdrop", "simcut")
    ]
    assert losses == pytest.approx([losses[0]] * 3, abs=2e-3)
    assert len({last(tmp_path / kind).validation_score for kind in ("none", "rdrop", "simcut")}) == 1


def test_admin_is_profiled_once(toy_data, tmp_path):
    flags = f"--arch admin_transformer_tiny {LAYERS} {FAST} --admin-init profile --disable-validation --lr 0"
    omegas = [
        store.load(train(toy_data, tmp_path, f"{flags} --max-update {n} --seed {n}"))
        .weights["encoder.stack.connection.omega"]
        .clone()
        for n in (1, 2)
    ]
    assert omegas[0][0].unique().tolist() == [1]
    assert (omegas[0][2:] > omegas[0][1:-1]).all()
    assert torch.equal(*omegas)
