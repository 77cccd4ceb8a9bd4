"""Which graphs go to CTranslate2, and that those which do compute what ours compute."""

import math

import pytest
import torch

from fairseq_ext.export import ctranslate2 as export
from fairseq_ext.export.ctranslate2 import write_ctranslate2
from fairseq_ext.text.subwords.dictionary import SPECIALS
from fairseq_ext.utils.errors import UserError
from tests.helpers import EOS, SMALL, VOCABULARY, build, perturbed, sentences

ctranslate2 = pytest.importorskip("ctranslate2")

SYMBOLS = [f"w{id_}" for id_ in range(len(SPECIALS), VOCABULARY)]
WORDS = [*SPECIALS, *SYMBOLS]
POST_NORM = "--no-encoder-normalize-before --no-decoder-normalize-before"
DEEPNORM = "--encoder-connection deepnorm --decoder-connection deepnorm"


def small(flags="", *sizes):
    return perturbed(build(f"--arch deep_transformer {SMALL} --decoder-layers 2 {flags}", *sizes))


@pytest.mark.parametrize(
    "flags",
    [
        "",
        POST_NORM,
        "--no-encoder-normalize-before",
        "--encoder-layers 60",
        "--encoder-positions rotary --decoder-positions rotary --norm-type rms",
        "--encoder-positions rotary --qk-norm --decoder-attention-heads 1",
        "--encoder-positions relative --decoder-positions relative --no-token-positional-embeddings",
        f"{POST_NORM} --encoder-positions rotary --norm-type rms --layernorm-embedding",
        "--share-all-embeddings",
        "--no-bias --encoder-positions rotary --qk-norm --decoder-attention-heads 1 --encoder-head-dim 6",
        "--encoder-positions bucketed --decoder-positions bucketed --position-buckets 8 --position-reach 12 --no-bias "
        "--norm-type rms --norm-eps 1e-2 --attention-scale 1 --gated-ffn --output-scale 0.5 --start-symbol bos "
        "--encoder-head-dim 6 --decoder-head-dim 10 --decoder-attention-heads 3",
        f"{DEEPNORM} --sinusoids marian --output-bias --output-scale 2 --gated-ffn --activation-fn swish",
        "--encoder-learned-pos --decoder-learned-pos --layernorm-embedding",
        "--no-token-positional-embeddings --no-scale-embedding",
        "--no-encoder-final-norm --no-decoder-final-norm",
        "--decoder-embed-dim 24 --decoder-attention-heads 3",
        "--encoder-ffn-scale 0.5 --decoder-ffn-scale 2",
        "--encoder-pattern s|fsf|s|f --decoder-pattern sx|fsxf",
        "--encoder-layers-to-keep 0,3 --encoder-layerdrop 0.2",
        f"{DEEPNORM} --encoder-layers 20 --encoder-ffn-scale 0.5",
        f"{DEEPNORM} --layernorm-embedding --encoder-learned-pos",
        *(f"--activation-fn {name}" for name in ("gelu", "gelu_accurate", "swish", "tanh", "sigmoid")),
    ],
)
def test_decoding_step_by_step_gives_our_distributions(flags, tmp_path):
    model = small(flags)
    assert write_ctranslate2(model, SYMBOLS, SYMBOLS, tmp_path / "out") < 5e-5

    rows = [sentences([length], left=True, seed=length) for length in (9, 3, 6)]
    results = ctranslate2.Translator(str(tmp_path / "out"), intra_threads=1).translate_batch(
        [[WORDS[id_] for id_ in row[0, :-1]] for row in rows],
        beam_size=1,
        min_decoding_length=0,
        max_decoding_length=8,
        length_penalty=0,
        return_scores=True,
        return_end_token=True,
    )
    for row, result in zip(rows, results, strict=True):
        ids = [WORDS.index(word) for word in result.hypotheses[0]]
        with torch.no_grad():
            best = model(row, None, torch.tensor([[EOS, *ids[:-1]]]))[0][0].log_softmax(-1).max(-1)
        assert best.indices.tolist() == ids
        assert best.values.sum().item() == pytest.approx(result.scores[0], abs=1e-3)


def test_deepnorm_is_exact_even_where_the_norms_epsilon_matters(tmp_path):
    model = small(f"{DEEPNORM} --no-token-positional-embeddings")
    with torch.no_grad():
        for parameter in (
            model.encoder.embed.table.weight,
            *model.encoder.stack.layers[0][0].branch.parameters(),
        ):
            parameter *= 1e-3
    assert write_ctranslate2(model, SYMBOLS, SYMBOLS, tmp_path / "out") < 5e-5


def test_separate_vocabularies_keep_their_sides(tmp_path):
    write_ctranslate2(small("", VOCABULARY, 12), SYMBOLS, list("abcdefgh"), tmp_path / "out")
    translator = ctranslate2.Translator(str(tmp_path / "out"), intra_threads=1)
    (result,) = translator.translate_batch([SYMBOLS[-3:]], max_decoding_length=6, min_decoding_length=6)
    assert set(result.hypotheses[0]) <= {*SPECIALS, *"abcdefgh"}


@pytest.mark.parametrize(("quantization", "share"), [("int8", 0.5), ("float16", 0.6), ("bfloat16", 0.6)])
def test_quantization_shrinks_the_folder_and_leaves_the_model_alone(quantization, share, tmp_path):
    model = small("--encoder-embed-dim 128 --encoder-ffn-embed-dim 512 --share-all-embeddings")
    before = {name: value.clone() for name, value in model.state_dict().items()}
    exact = write_ctranslate2(model, SYMBOLS, SYMBOLS, tmp_path / "exact")
    assert exact < write_ctranslate2(model, SYMBOLS, SYMBOLS, tmp_path / "small", quantization) < 1.5
    sizes = [(tmp_path / name / "model.bin").stat().st_size for name in ("small", "exact")]
    assert sizes[0] < share * sizes[1]
    assert {path.name for path in (tmp_path / "small").iterdir()} == {
        path.name for path in (tmp_path / "exact").iterdir()
    }
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def refusal(model, folder, symbols=SYMBOLS, quantization=None):
    with pytest.raises(UserError) as caught:
        write_ctranslate2(model, symbols, symbols, folder / "out", quantization)
    assert not list(folder.iterdir())
    return str(caught.value)


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ("--arch dlcl_transformer_tiny", ["dlcl connection"]),
        ("--arch delight_transformer_tiny", ["DeLighT attention", "DExTra", "light cross-attention"]),
        ("--arch lv_transformer_tiny", ["dynamic convolution"]),
        ("--arch sandwich_transformer_tiny", ["encoder's sublayer order", "ss|"]),
        ("--arch macaron_transformer_tiny", ["encoder's sublayer order", "decoder's sublayer order"]),
        ("--arch deep_transformer_tiny --encoder-pattern ssff", ["sublayer order"]),
        ("--arch deep_transformer_tiny --decoder-connection fusion", ["fusion connection"]),
        ("--arch deep_transformer_tiny --encoder-connection transparent", ["transparent connection"]),
        ("--arch deep_transformer_tiny --activation-fn prelu", ["prelu activation"]),
        ("--arch deep_transformer_tiny --adaptive-softmax-cutoff 10", ["adaptive softmax"]),
        ("--arch deep_transformer_tiny --encoder-positions relative", ["on top of absolute"]),
        ("--arch deep_transformer_tiny --qk-norm", ["QK-norm"]),
        (
            "--arch deep_transformer_tiny --short-conv --value-residual",
            ["short convolution", "value residual"],
        ),
        ("--arch deep_transformer_lm_tiny", ["language model"]),
    ],
)
def test_other_graphs_are_refused_by_the_parts_in_the_way(flags, parts, tmp_path):
    message = refusal(build(flags), tmp_path)
    assert all(part in message for part in parts), message


def test_a_weight_without_a_place_is_refused(tmp_path):
    model = small()
    model.encoder.stack.gate = torch.nn.Parameter(torch.ones(1))
    assert "encoder.stack.gate" in refusal(model, tmp_path)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_outputs_that_disagree_are_refused(quantization, tmp_path, monkeypatch):
    monkeypatch.setitem(export._ACTIVATIONS, "gelu", "SWISH")
    assert "differ" in refusal(small("--activation-fn gelu"), tmp_path, quantization=quantization)


def test_diverged_weights_are_refused(tmp_path):
    model = small()
    model.decoder.stack.norm.bias.detach()[0] = math.nan
    assert "diverge" in refusal(model, tmp_path)


@pytest.mark.filterwarnings("ignore:overflow")
def test_weights_beyond_float16_are_refused(tmp_path):
    model = small()
    model.encoder.stack.layers[-1][-1].branch.fc2.bias.detach()[0] = 1e5
    assert "overflow in float16" in refusal(model, tmp_path, quantization="float16")


def test_symbols_must_fit_the_model(tmp_path):
    assert "40 entries and the data of 39" in refusal(small(), tmp_path, SYMBOLS[1:])
    assert "twice" in refusal(small(), tmp_path, [*SYMBOLS[1:], SYMBOLS[1]])
