"""A checkpoint's graphs in ONNX Runtime against its modules in torch."""

import logging
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from fairseq.sequence_generator import SequenceGenerator

import fairseq_ext
from fairseq_ext.decoding import compiling
from fairseq_ext.decoding.compiling import WORTH_COMPILING, CompilingEngine, can_compile
from fairseq_ext.decoding.graphs import checking, operators
from fairseq_ext.decoding.onnx_engine.engine import OnnxEngine
from fairseq_ext.decoding.onnx_engine.state import State
from fairseq_ext.decoding.prefixes import Prefixed
from fairseq_ext.decoding.search import SearchConfig, padded
from fairseq_ext.decoding.search.beam import search_batch, search_beams
from fairseq_ext.decoding.torch_engine.engine import TorchEngine
from fairseq_ext.decoding.torch_engine.int8 import Int8Linear, quantize_
from fairseq_ext.plugin.generator import accelerate
from fairseq_ext.testing import Case
from fairseq_ext.utils.defaults import PAD
from tests.decoding.test_search import SOURCE, assert_same, model_of
from tests.helpers import SMALL

CPU = torch.device("cpu")
LAYERS = {"encoder_layers": 2, "decoder_layers": 2}
T5 = {"encoder_positions": "bucketed", "decoder_positions": "bucketed", "norm_type": "rms", "bias": False}
T5 |= {"gated_ffn": True, "activation_fn": "gelu_accurate", "start_symbol": "bos", "attention_scale": 1.0}
CASES = [
    Case("fast_transformer_tiny", {"short_conv": True, "value_residual": True}),
    Case(flags=LAYERS | T5),
    Case(
        flags=LAYERS
        | {"encoder_normalize_before": False, "decoder_normalize_before": False, "output_bias": True}
    ),
    Case(flags=LAYERS | {"encoder_positions": "learned", "decoder_positions": "relative", "qk_norm": True}),
    Case(
        flags={"encoder_layers": 9, "encoder_connection": "dlcl", "decoder_layers": 1, "decoder_ode": "rk2"}
    ),
    Case(flags=LAYERS | {"encoder_connection": "transparent", "decoder_connection": "attention_residual"}),
    Case(
        flags=LAYERS | {"encoder_connection": "fusion", "decoder_connection": "dlcl", "weight_type": "vector"}
    ),
    Case("delight_transformer_tiny", {"delight_emb_map_dim": 32}),
    Case("macaron_transformer_tiny"),
]


@pytest.fixture(autouse=True)
def _compact_tiny_caches(monkeypatch):
    monkeypatch.setattr("fairseq_ext.decoding.onnx_engine.state._LEAST_BYTES", 0)


def compiled(model, int8=False):
    engine = CompilingEngine(TorchEngine([model], CPU), int8)
    with mock.patch.object(compiling.logger, "debug", side_effect=AssertionError):
        engine.expect(WORTH_COMPILING)
    return engine


def assert_equal_searches(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        assert [each.tokens.tolist() for each in found] == [each.tokens.tolist() for each in expected]
        for mine, other in zip(found, expected, strict=True):
            np.testing.assert_allclose(mine.sums, other.sums, atol=1e-3)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_graphs_search_as_the_modules_do(case):
    """The limits are long enough for the cache to be compacted, and sentences leave at their own."""
    model, source = case.perturbed(), SOURCE.numpy()[:3]
    engine, plain = compiled(model), TorchEngine([model], CPU)
    config = SearchConfig(3, 19, 9, limits=[19, 11, 17])
    expected = search_batch(plain, source, config)
    assert_equal_searches(engine.whole_search(source, config), expected)
    assert_equal_searches(search_beams(engine.decoder(source, config), 3, config), expected)
    assert_equal_searches(engine.whole_search(source[:1], SearchConfig(3, 19, 9)), expected[:1])
    target = padded([each.tokens for each, *_ in expected], left=False)
    for name in "score", "attention":
        ours, theirs = (getattr(each, name)(source, target)[target != PAD] for each in (engine, plain))
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_relative_positions_count_forced_tokens():
    model, config = CASES[1].perturbed(), SearchConfig(3, 10, 9)
    engines = (Prefixed(each, [5], [6, 7]) for each in (compiled(model), TorchEngine([model], CPU)))
    assert_equal_searches(*(search_batch(each, SOURCE.numpy()[:2], config) for each in engines))


def test_compacting_keeps_the_slots_that_are_read():
    state = State({}, {"mask": [1, 0], "keys": [0, 1]}, 2)
    read = np.zeros((2, 2, 16), bool)  # 8 steps of 2 slots. Only the last step has two that a sentence reads.
    read[0, :, :14:2] = read[1, :, 1:14:2] = read[:, 0, 14] = read[:, 1, 15] = True
    state.arrays = {"mask": np.where(read, 0, -np.inf), "keys": np.arange(32).reshape(2, 16, 1)}
    state.slots = [2] * 8
    state.compact(np.array([[0, 1], [1, 1]]))
    assert state.arrays["keys"][..., 0].tolist() == [[*range(0, 14, 2), 14, 15], [*range(17, 30, 2), 31, 30]]
    assert state.slots == [1] * 7 + [2]


def test_a_translator_compiles_once_there_is_enough_work(toy_data, toy_model):
    lines = (toy_data / "raw/test.en").read_text().splitlines()[:24]
    translator = fairseq_ext.load(toy_model)
    expected = translator.search(lines, nbest=2)
    modules = weakref.ref(translator.engine.current.models[0].decoder.output_projection)
    translator.engine.work_left = 0
    with mock.patch.object(torch, "get_num_threads", return_value=3):  # So the batches run in threads.
        found = translator.search(lines, nbest=2)
    assert translator.engine.expect(0).threads == 3 and modules() is None
    for ours, theirs in zip(found, expected, strict=True):
        assert [(text, pytest.approx(score, abs=1e-4)) for text, score, *_ in ours] == [
            each[:2] for each in theirs
        ]


@pytest.mark.slow
def test_an_ensemble_samples_and_requires_terms_as_in_torch(toy_data, toy_model):
    lines = (toy_data / "raw/test.en").read_text().splitlines()[:12]
    ours, plain = (fairseq_ext.load(toy_model, toy_model) for _ in range(2))
    for each in ours, plain:
        each.engine.current.models[1].decoder.stack.norm.weight.detach().mul_(0.5)
    ours.engine.work_left, plain.engine.work_left = 0, np.inf
    for options in {"sampling": True}, {"sampling_topp": 0.99, "temperature": 2}, {"terms": {"the": "Katze"}}:
        assert ours.translate(lines, **options) == plain.translate(lines, **options)
    assert isinstance(ours.engine.current, OnnxEngine)


@pytest.mark.parametrize("work_left", [0, np.inf], ids=["onnx", "torch"])
def test_a_nucleus_found_in_stages_gives_the_same_samples(toy_data, toy_model, monkeypatch, work_left):
    lines = (toy_data / "raw/test.en").read_text().splitlines()[:12]
    translator, options = fairseq_ext.load(toy_model), {"sampling_topp": 0.9, "temperature": 1.5}
    translator.engine.work_left = work_left
    monkeypatch.setattr("fairseq_ext.decoding.search.sampling._FIRST_LOOK", 10**6)
    expected = translator.translate(lines, **options)
    monkeypatch.setattr("fairseq_ext.decoding.search.sampling._FIRST_LOOK", 1)
    monkeypatch.setattr("fairseq_ext.decoding.search.sampling._GROWTH", 3)
    monkeypatch.setattr("fairseq_ext.decoding.onnx_engine.engine._MOST_BY_TOP_K", 4)
    assert translator.translate(lines, **options) == expected


@pytest.mark.parametrize("int8", [False, True])
def test_graphs_that_fail_their_check_are_not_used(int8, monkeypatch, caplog):
    monkeypatch.setattr(checking, "INT8_TOLERANCE" if int8 else "TOLERANCE", -1)
    engine = CompilingEngine(TorchEngine([model := Case(flags=LAYERS).perturbed()], CPU), int8)
    with caplog.at_level(logging.DEBUG, compiling.__name__):
        engine.expect(WORTH_COMPILING)
    assert isinstance(engine.current, TorchEngine) and "differ from the model's" in caplog.text
    assert isinstance(model.decoder.output_projection, Int8Linear) == int8
    assert all(search_batch(engine, SOURCE.numpy(), SearchConfig(2, 3)))


def test_only_our_own_modules_in_float32_are_compiled():
    class Theirs(torch.nn.Identity):
        pass

    def extend(model):
        model.decoder.narrow = Theirs()

    assert can_compile([Case(flags=LAYERS).perturbed()])
    for change in extend, quantize_, torch.nn.Module.bfloat16, lambda model: model.decoder.embed.train():
        change(model := Case(flags=LAYERS).perturbed())
        assert not can_compile([model])


def test_int8_withstands_one_huge_channel_and_does_not_depend_on_the_batch(monkeypatch):
    monkeypatch.setattr(operators, "_LEAST_INT8", 0)
    model, source = Case(flags=LAYERS | {"share_all_embeddings": False}).perturbed(), SOURCE.numpy()
    with torch.no_grad():
        model.decoder.stack.norm.bias[0] = 300
        model.decoder.output_projection.weight[:, 0] /= 300
    target = np.full((len(source), 3), 7)
    exact, engine = TorchEngine([model], CPU).score(source, target), compiled(model, int8=True)
    quantize_(model)
    for each in TorchEngine([model], CPU), engine:
        assert 0 < np.abs(each.score(source, target) - exact).mean() < 0.05
    np.testing.assert_allclose(
        each.score(source[2:3], target[:1]), each.score(source, target)[2:3], atol=1e-4
    )


def test_fairseq_generate_compiles_a_frozen_model_alone(monkeypatch):
    monkeypatch.setattr(compiling, "WORTH_COMPILING", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    model = model_of(f"--arch deep_transformer_tiny {SMALL}")
    plain = SequenceGenerator([model], model.decoder.dictionary, beam_size=4, max_len_b=24)
    assert accelerate(plain, int8=False, cuda_graphs=False).engine is None  # Training may change its weights.
    model.make_generation_fast_()
    fast = accelerate(plain, int8=False, cuda_graphs=False)
    sample = {"net_input": {"src_tokens": SOURCE.repeat(2, 1), "src_lengths": None}}
    assert_same(fast.generate([model], sample), plain.generate([model], sample))
    assert isinstance(fast.engine.current, OnnxEngine)
