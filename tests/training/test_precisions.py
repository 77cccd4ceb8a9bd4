"""fairseq's real --fp16, --memory-efficient-fp16 and --amp, down the branches that a GPU takes, on a CPU."""

import shutil

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from experiments.benchmarks.simulated_gpu import Operations, simulated_gpu
from fairseq_ext.checkpoints import store
from fairseq_ext.nn.losses.cross_entropy import fused_label_smoothed_loss, plain_loss
from fairseq_ext.plugin.loading import parse_training_flags
from fairseq_ext.training.trainer import DeepTrainer
from fairseq_ext.workflows.api import run
from fairseq_ext.workflows.run.plan import make_plan
from fairseq_ext.workflows.run.request import request_of
from tests.helpers import SMALL, build, fairseq, sentences
from tests.training.helpers import FAST, MODEL, assert_same_weights, last, traced

RUN = f"{MODEL} --dropout 0 --encoder-layers 2 --max-tokens 200 --disable-validation --adam-eps 1e-6"
PRECISIONS = {
    "float32": "",
    "fp16": "--fp16 --fp16-init-scale 4 --fp16-scale-window 3",
    "lean": "--memory-efficient-fp16 --fp16-init-scale 4",
    "amp": "--amp --amp-init-scale 4 --amp-scale-window 3",
    "bf16": "--bf16",
    "autocast": "--bf16-autocast",
}
HALF = list(PRECISIONS)[1:]


@pytest.fixture(autouse=True)
def _gpu():
    with simulated_gpu():
        yield


def moments(folder, name="exp_avg"):
    return torch.cat([own[name].flatten() for own in last(folder).optimizer_state["state"].values()])


@pytest.fixture(scope="module")
def begun(toy_data, tmp_path_factory):
    """For a precision, the folder of its first two updates."""
    root = tmp_path_factory.mktemp("begun")

    def folder(name):
        if not (root / name).exists():
            traced(toy_data, root / name, f"{RUN} {PRECISIONS[name]} --max-update 2")
        return root / name

    return folder


def near(one, other):
    return (one - other).norm() < 0.15 * other.norm()


@pytest.mark.parametrize("name", HALF)
def test_adam_sees_the_gradients_of_float32(begun, name):
    assert near(moments(begun(name)), moments(begun("float32")))
    assert not torch.equal(moments(begun(name)), moments(begun("float32")))


@pytest.mark.slow
@pytest.mark.parametrize("before", PRECISIONS)
def test_a_run_goes_on_in_any_other_precision(begun, toy_data, tmp_path, before):
    for name, flags in PRECISIONS.items():
        traced(toy_data, shutil.copytree(begun(before), tmp_path / name), f"{RUN} {flags} --max-update 3")
    for name in PRECISIONS:
        assert last(tmp_path / name).updates == 3
        assert near(moments(tmp_path / name, "exp_avg_sq"), moments(tmp_path / before, "exp_avg_sq")), name
        assert_same_weights(
            *(
                each.for_inference({k: v.float() for k, v in each.weights.items()})
                for each in (last(tmp_path / name), last(tmp_path / before))
            ),
            3e-3 if "lean" not in (name, before) else 8e-3,
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fp16", "lean", "amp", "autocast"])
def test_growing_and_reordering_resume_exactly_with_their_loss_scale(toy_data, tmp_path, name):
    flags = f"{RUN} {PRECISIONS[name]} --encoder-layers 4 --grow-by 2 --grow-at 4 --aeiu-order-at 5 --max-update 7"
    traced(toy_data, tmp_path / "whole", flags)
    traced(toy_data, tmp_path / "broken", f"{flags} --max-update 6")
    traced(toy_data, tmp_path / "broken", flags)
    assert_same_weights(last(tmp_path / "broken"), last(tmp_path / "whole"))
    scales = [last(tmp_path / each).optimizer_state.get("loss_scale") for each in ("whole", "broken")]
    assert scales == [{"fp16": 16, "amp": 16, "lean": 4}.get(name)] * 2


@pytest.mark.parametrize(
    "flags", ["--amp --amp-init-scale 8388608 --optimizer fused_muon", "--fp16 --fp16-init-scale 65536"]
)
def test_an_overflow_lowers_the_scale_and_spoils_nothing(toy_data, tmp_path, flags):
    assert [update for update, *_ in traced(toy_data, tmp_path, f"{RUN} {flags} --max-update 2")][-1] == 2
    assert last(tmp_path).optimizer_state["loss_scale"] < 65536
    assert moments(tmp_path).isfinite().all()


def test_autocast_validates_in_float32(toy_data, tmp_path):
    flags = f"--arch dlcl_transformer_tiny {FAST} --cpu --max-update 1 --lr 1e-30"
    for name, precision in ("exact", ""), ("autocast", "--bf16-autocast"):
        traced(toy_data, tmp_path / name, f"{flags} {precision}")
    assert last(tmp_path / "autocast").validation_score == last(tmp_path / "exact").validation_score


def test_run_accepts_another_precision_in_its_folder(begun, toy_data, tmp_path):
    shutil.copytree(begun("fp16"), tmp_path / "checkpoints")
    with pytest.raises(ValueError, match="different run") as refusal:  # for its other flags
        run(toy_data, out=tmp_path, arch="dlcl_transformer_tiny", bf16=True, dry_run=True)
    assert "16" not in str(refusal.value).partition("different run")[2].replace("0.0016", "")


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_the_moving_average_follows_that_of_float32(toy_data, tmp_path, name):
    def moved(folder, precision):
        flags = "--store-ema --ema-decay 0.999 --save-interval-updates 1 --max-update 3 --lr 0.03"
        traced(toy_data, folder, f"{RUN} {precision} {flags}")
        first, final = (store.load(folder / f"checkpoint_1_{n}.pt").ema_weights[0] for n in (1, 3))
        return torch.cat([(final[key] - first[key]).flatten() for key in first if "layers" in key])

    half, full = moved(tmp_path / name, PRECISIONS[name]), moved(tmp_path / "full", "")
    assert (half - full).norm() < 0.3 * full.norm()


def test_an_average_that_was_kept_in_half_precision_starts_again(toy_data, tmp_path):
    flags = f"{RUN} --bf16 --store-ema --ema-decay 0.999"
    traced(toy_data, tmp_path, f"{flags} --max-update 1")
    old = last(tmp_path)
    old.state["extra_state"]["ema"] = {
        name: 0 * each for name, each in old.state["extra_state"].pop("ema_fp32_params").items()
    }
    old.save(old.path)
    traced(toy_data, tmp_path, f"{flags} --max-update 2")
    torch.testing.assert_close(
        dict(last(tmp_path).ema_weights[0]), dict(last(tmp_path).weights), rtol=0.01, atol=1e-4
    )


def test_half_precision_decodes(begun, toy_data):
    def scores(*flags):
        words = "--task", "deep_translation", "--max-len-b", 3, "--num-workers", 0, *flags
        lines = fairseq(
            "generate", toy_data, "--path", begun("fp16") / "checkpoint_last.pt", *words
        ).splitlines()
        return [float(line.split("\t")[1]) for line in sorted(lines) if line.startswith("H-")]

    half, full = scores("--fp16", "--cuda-graphs"), scores()
    assert len(half) == 30
    assert half != full
    assert half == pytest.approx(full, abs=0.05)


def test_a_further_batch_reads_nothing_from_the_device(toy_data, tmp_path, monkeypatch):
    reads, step = [], DeepTrainer.train_step

    def counting(trainer, samples):
        with Operations() as counted:
            stats = step(trainer, samples)
        reads.append(counted.host_reads)
        return stats

    monkeypatch.setattr(DeepTrainer, "train_step", counting)
    for batches in 1, 3:
        traced(
            toy_data,
            tmp_path / str(batches),
            f"{RUN} {PRECISIONS['fp16']} --dropout 0.1 --update-freq {batches} --max-update 2",
        )
    assert reads[1] == reads[3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_half_precision_loss_takes_three_products_and_keeps_small_gradients(dtype):
    torch.manual_seed(0)
    exact = [torch.randn(40, 16).to(dtype).float(), (0.3 * torch.randn(20_000, 16)).to(dtype).float()]
    half, targets = [each.to(dtype).requires_grad_() for each in exact], torch.randint(50, (40,))
    with Operations() as counted:
        loss, nll = fused_label_smoothed_loss(*half, targets, 0.1)
        grads = torch.autograd.grad(128 * loss, half)
    assert counted.counts["mm"] + counted.counts["addmm_"] == 3
    expected = plain_loss(*(each.requires_grad_() for each in exact), targets, 0.1)
    torch.testing.assert_close((loss, nll), expected, rtol=2e-3, atol=0)
    features_grad, weight_grad = torch.autograd.grad(128 * expected[0], exact)
    for found, wanted in (
        (grads[0], features_grad),
        (grads[1][:50], weight_grad[:50]),
        (grads[1][50:], weight_grad[50:]),
    ):
        assert (found.float() - wanted).norm() < 0.02 * wanted.norm()


def test_dlcls_own_gradient_does_not_overflow_first():
    model = build(
        f"--arch dlcl_transformer_tiny {SMALL} --encoder-embed-dim 128 --encoder-layers 1 --share-all-embeddings"
    ).half()
    batch, mixing = sentences([30] * 16, left=True), model.decoder.stack.connection.weight
    loss = F.cross_entropy(
        model(batch, None, batch)[0].float().flatten(0, 1), batch.roll(1, 1).flatten(), reduction="sum"
    )
    others = [each for name, each in model.named_parameters() if "connection.weight" not in name]
    largest = max(grad.abs().max().item() for grad in torch.autograd.grad(loss, others, retain_graph=True))
    own, *rest = torch.autograd.grad(loss * (16_000 / largest), [mixing, *others])
    assert 65_504 < own.abs().max() < torch.inf and all(grad.isfinite().all() for grad in rest)


def test_scaled_products_forbid_cublas_to_sum_in_half_precision():
    matmul, allowed = torch.backends.cuda.matmul, []

    class ScaledProducts(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func._opname in ("addmm", "addmm_") and (kwargs or {}).get("alpha", 1) != 1:
                allowed.append(matmul.allow_fp16_reduced_precision_reduction)
            return func(*args, **kwargs or {})

    model = build(f"--arch dlcl_transformer_tiny {SMALL} --encoder-layers 1 --decoder-layers 1").half()
    batch = sentences([5, 5], left=True)
    with ScaledProducts():
        features = model(batch, None, batch, features_only=True)[0].flatten(0, 1)
        weight = model.decoder.output_projection.weight
        fused_label_smoothed_loss(features, weight, batch.flatten(), 0.1)[0].backward()
    assert allowed == [False] * 4  # The loss has two, and each stack's DLCL has one.
    assert matmul.allow_fp16_reduced_precision_reduction


def test_attention_never_takes_cudnns_kernel(monkeypatch):
    allowed, attention = [], F.scaled_dot_product_attention

    def spy(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    batch = sentences([5, 3], left=True)
    build(f"--arch deep_transformer_tiny {SMALL}")(batch, None, batch)
    assert allowed and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_bare_run_on_eight_gpus_gives_each_a_batch(toy_data, tmp_path, monkeypatch):
    for name, value in {"is_available": True, "device_count": 8, "is_bf16_supported": True}.items():
        monkeypatch.setattr(torch.cuda, name, lambda value=value, **_: value)
    command = make_plan(request_of(toy_data, tmp_path)).train
    args = parse_training_flags(command[command.index(str(toy_data)) :])
    assert (args.distributed_world_size, args.max_tokens, args.update_freq, args.bf16) == (8, 2048, [1], True)


def test_pairs_too_long_for_a_derived_batch_are_counted(toy_data, tmp_path, warned, monkeypatch):
    monkeypatch.setattr("fairseq_ext.workflows.run.flags.SHORTEST_BATCH", 1)
    planned = make_plan(request_of(toy_data, tmp_path, arch="deep_transformer_tiny", tokens_per_update=18))
    pairs = zip(*(planned.data().dataset("train", side) for side in ("en", "de")), strict=True)
    assert warned(f"{sum(max(map(len, pair)) > 18 for pair in pairs)} of 600 training pairs")
