import json
import math
import subprocess
import sys
import tracemalloc
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch

from fairseq_ext.ordering import spectral_metrics
from fairseq_ext.ordering.spectral import eigenvalues
from fairseq_ext.ordering.spectral_fits import fit_power_law
from fairseq_ext.utils.errors import UserError

GOLDEN = json.loads(Path(__file__).with_name("golden-htsr.json").read_text(encoding="utf-8"))

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def with_spectrum(values, columns=None):
    """A dense matrix whose squared singular values are `values`."""
    rows = len(values)
    left, _ = np.linalg.qr(gaussian(rows, rows, seed=1))
    right, _ = np.linalg.qr(gaussian(columns or rows, rows, seed=2))
    return left * np.sqrt(values) @ right.T


def plain_fit(values):
    """The definition, one tail at a time: (distance, alpha, xmin, size)."""
    small = len(values) < 20
    fits = []
    for start in range(len(values) - (7 if small else 1)):
        tail = values[start:] / values[start]
        size = len(tail)
        alpha = 1 + (size - 1 if small else size) / np.log(tail).sum()
        distance = np.abs(1 - tail ** (1 - alpha) - np.arange(size) / size).max()
        fits.append((distance, alpha, values[start], size))
    return min(fits)


def plain_eigenvalues(matrix):
    return np.sort(np.linalg.svd(matrix, compute_uv=False) ** 2)


@pytest.fixture(scope="module")
def t5_small():
    hub = pytest.importorskip("huggingface_hub")
    safetensors = pytest.importorskip("safetensors")
    model = GOLDEN["model"]
    try:
        path = hub.hf_hub_download(model["id"], model["file"], revision=model["revision"])
    except Exception as error:  # the hub's errors for being offline or refused share no base class
        if hub.constants.HF_HUB_OFFLINE:
            pytest.skip(f"HF_HUB_OFFLINE is set, and {model['id']} is not in the cache")
        pytest.fail(f"cannot download {model['id']} ({error!r}); without a network, set HF_HUB_OFFLINE=1")
    with safetensors.safe_open(path, framework="pt") as weights:
        return {name: weights.get_tensor(name) for name in GOLDEN["matrices"]}


@pytest.mark.parametrize("name", GOLDEN["matrices"])
@pytest.mark.slow
def test_agrees_with_weightwatcher_on_t5_small(t5_small, name):
    expected = dict(GOLDEN["matrices"][name])
    assert list(t5_small[name].shape) == expected.pop("shape")
    del expected["rand_distance_std"]
    ours = asdict(spectral_metrics(t5_small[name], mp_fit=True, randomize=True))
    assert ours.pop("rand_distance") == pytest.approx(expected.pop("rand_distance_mean"), abs=0.005)
    for metric in ("mp_softrank", "sigma_mp"):
        assert ours.pop(metric) == pytest.approx(expected.pop(metric), rel=1e-3)
    assert ours == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("alpha", [1.8, 2.5, 4.0, 6.0])
def test_recovers_a_known_exponent_above_a_bulk(alpha):
    tail = (1 - np.arange(150) / 150) ** (-1 / (alpha - 1))  # the quantiles of a power law from 1
    values = np.concatenate([np.linspace(0.01, 0.9, 50), tail])
    metrics = spectral_metrics(with_spectrum(values, columns=300))
    assert metrics.alpha == pytest.approx(alpha, rel=0.02)
    assert metrics.xmin == pytest.approx(1, rel=0.2)
    assert metrics.stable_rank == pytest.approx(values.sum() / values.max())
    assert metrics.log_norm == pytest.approx(math.log10(values.sum()))
    assert metrics.log_alpha_norm == pytest.approx(math.log10((values**metrics.alpha).sum()))
    assert (metrics.mp_softrank, metrics.sigma_mp, metrics.rand_distance) == (None, None, None)


@pytest.mark.parametrize("alpha", [2.0, 3.0, 5.0])
def test_recovers_the_exponent_of_a_random_sample_within_its_error(alpha):
    values = 1 + np.random.default_rng(0).pareto(alpha - 1, 300)
    metrics = spectral_metrics(np.diag(np.sqrt(values)))
    assert abs(metrics.alpha - alpha) < 3 * metrics.sigma < alpha / 2


@pytest.mark.parametrize("size", [8, 9, 12, 19, 20, 21, 181, 182, 700])
def test_the_blocked_scan_equals_the_plain_one(size):
    for seed in range(3):
        values = np.sort(np.random.default_rng(seed).lognormal(sigma=seed + 0.5, size=size))
        law = fit_power_law(values)
        assert (law.distance, law.alpha, law.xmin, law.tail_size) == pytest.approx(
            plain_fit(values), rel=1e-10
        )


def test_the_scan_needs_little_memory():
    values = np.sort(np.random.default_rng(0).lognormal(size=4096))
    tracemalloc.start()
    try:
        fit_power_law(values)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4e6  # all tails at once would take 134 MB an array


@pytest.mark.parametrize(
    "matrix",
    [
        gaussian(64, 64),
        gaussian(200, 48),
        gaussian(64, 20) @ gaussian(20, 96, seed=1),
        1e5 * gaussian(64, 20) @ gaussian(20, 96, seed=1),
        with_spectrum(np.geomspace(2e-5, 1e3, 64), columns=96),
        with_spectrum(np.geomspace(1e-4, 1e12, 64), columns=96),
    ],
    ids=["square", "tall", "low rank", "low rank and large", "ill-conditioned", "very ill-conditioned"],
)
def test_the_gram_matrix_gives_what_an_svd_does(matrix):
    plain, fast = (values[values > 1e-5] for values in (plain_eigenvalues(matrix), eigenvalues(matrix)))
    np.testing.assert_allclose(fast, plain, rtol=1e-6)
    metrics = spectral_metrics(matrix)
    assert (metrics.D, metrics.alpha, metrics.xmin, metrics.num_pl_spikes) == pytest.approx(plain_fit(plain))


def test_ties_at_the_top_do_not_spoil_the_fit():
    values = np.concatenate([(1 - np.arange(90) / 100) ** -0.5, [4, 4, 4]])
    assert spectral_metrics(np.diag(np.sqrt(values))).alpha == pytest.approx(3.3, abs=0.3)


@pytest.mark.parametrize("shape", [(200, 200), (200, 800)])
def test_noise_is_all_bulk_and_a_spike_stands_out(shape):
    noise = gaussian(*shape)
    spike = 0.3 * np.outer(gaussian(shape[0], seed=1), gaussian(shape[1], seed=2))
    plain, spiked = (spectral_metrics(m, mp_fit=True, randomize=True) for m in (noise, noise + spike))
    assert plain.mp_softrank == pytest.approx(1, abs=0.08)
    assert plain.sigma_mp == pytest.approx(1, abs=0.03)
    assert spiked.mp_softrank < 0.4
    assert plain.rand_distance < 0.02 < spiked.rand_distance / 4


def test_shape_metrics_ignore_scale_and_transposition_and_nothing_overflows():
    matrix = gaussian(40, 90)
    base, other = spectral_metrics(matrix, mp_fit=True), spectral_metrics(1e60 * matrix.T, mp_fit=True)
    for metric in ("alpha", "D", "stable_rank", "mp_softrank"):
        assert getattr(other, metric) == pytest.approx(getattr(base, metric))
    assert other.log_alpha_norm == pytest.approx(base.log_alpha_norm + 120 * base.alpha)


def test_the_shuffle_follows_the_seed_and_leaves_its_input_alone():
    matrix = gaussian(32, 32)
    first, again, other = (spectral_metrics(matrix, randomize=True, seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert first.rand_distance != other.rand_distance
    assert np.array_equal(matrix, gaussian(32, 32))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_parameter_of_any_precision_equals_its_array(dtype, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    weight = torch.from_numpy(gaussian(96, 32)).to(dtype)
    third = torch.nn.Parameter(weight.to(device))[32:64]
    assert spectral_metrics(third) == spectral_metrics(weight[32:64].double().numpy())


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [
        (np.zeros((32, 32)), "nearly zero"),
        (1e-5 * gaussian(32, 32), "nearly zero"),
        (np.ones((32, 32)), "low rank.* has 1;"),
        (np.eye(32), "equal singular values"),
        (with_spectrum(np.ones(32)).astype(np.float32), "equal singular values"),
        (np.where(np.eye(32), np.nan, 1), "NaN"),
        (np.where(np.eye(32), -np.inf, 1), "infinite"),
        (gaussian(7, 100), "8 rows and columns"),
        (np.zeros((0, 9)), "8 rows and columns"),
        (gaussian(32), "two axes"),
        (gaussian(9, 9, 9), "two axes"),
        (torch.ones(9, 9, dtype=torch.complex64), "real matrix"),
    ],
)
def test_a_degenerate_matrix_is_an_error_that_names_it(matrix, cause):
    with pytest.raises(UserError, match=f"^layer 3 query .*{cause}"):
        spectral_metrics(matrix, name="layer 3 query")


def test_a_failed_bulk_fit_is_an_error_and_not_a_score():
    matrix = with_spectrum(np.append(np.linspace(1, 2, 63), 1e6), columns=256)
    assert spectral_metrics(matrix).stable_rank == pytest.approx(1, abs=1e-3)
    with pytest.raises(UserError, match=r"^fc1 has no Marchenko-Pastur bulk"):
        spectral_metrics(matrix, name="fc1", mp_fit=True)


def test_importing_loads_nothing_heavy():
    program = "import sys, fairseq_ext.ordering; print(*{'torch', 'scipy', 'fairseq'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""
