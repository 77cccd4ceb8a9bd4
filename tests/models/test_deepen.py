"""`deepen` keeps the logits of every model, and what it adds can be trained."""

from pathlib import Path

import pytest
import torch

import fairseq_ext
from fairseq_ext import testing
from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.deepen import deepen, with_decoder_layers
from fairseq_ext.checkpoints.loading import restore_model
from fairseq_ext.config import presets
from fairseq_ext.nn import FeedForward
from fairseq_ext.nn.connections import CONNECTIONS
from fairseq_ext.testing import Case
from fairseq_ext.utils.errors import UserError
from tests.helpers import sentences, train

FAMILIES = Path(__file__).parents[1] / "formats/v1/families"
SOURCE, PREVIOUS = sentences((7, 3), left=True), sentences((4, 6), left=False)
T5 = {
    **dict.fromkeys(("encoder_positions", "decoder_positions"), "bucketed"),
    **{"bias": False, "norm_type": "rms", "attention_scale": 1.0, "gated_ffn": True, "encoder_head_dim": 6},
}
DLCL = {"encoder_connection": "dlcl"}
OPTIONS = [
    T5,
    {"sinusoids": "marian", "output_bias": True, "share_all_embeddings": True},
    {"encoder_ode": "rk2"},
    {"short_conv": True, "value_residual": True},
    {"encoder_ode": "rk4", "encoder_positions": "relative", "qk_norm": True},
    {"encoder_layers": 4, "encoder_layers_to_keep": "0,2"},
    {"encoder_layers": 4, "encoder_layers_to_keep": "1,3", "encoder_connection": "deepnorm"},
    {"encoder_pattern": "(df)*3", "encoder_layers": 3, "encoder_layers_to_keep": "0,1"},
    DLCL | {"weight_type": "vector", "normalize_learned_weight": True, "history_window_size": 2},
    DLCL | {"encoder_layers": 3, "encoder_history_block_size": 2, "normalize_embedding": True},
]
CASES = [
    *(case for name in CONNECTIONS for case in testing.connection_cases(name)),
    *(Case(arch) for arch in presets.TRANSLATION if arch.endswith(("_tiny", "_toy"))),
    *(case for flags in OPTIONS for case in testing.option_cases(**flags)),
]


def checkpoint_of(model):
    return store.Checkpoint({"model": model.state_dict(), "cfg": {"model": model.args}})


@pytest.mark.sampled(9)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_logits_stay_and_every_new_layer_learns(case):
    model = case.perturbed()
    expected, depth = model(SOURCE, PREVIOUS), len(model.encoder.stack.layers)
    for mix in False, True:
        deeper = restore_model(deepen(checkpoint_of(model), depth + 3, mix))
        assert len(deeper.encoder.stack.layers) == depth + 3
        torch.testing.assert_close(logits := deeper(SOURCE, PREVIOUS), expected, atol=1e-5, rtol=0)
        logits.square().sum().backward()
        for part in *deeper.encoder.stack.layers[depth:], *[deeper.encoder.stack.connection] * mix:
            assert any(each.grad is not None and each.grad.any() for each in part.parameters())


@pytest.mark.parametrize("first_mix", [False, True])
@pytest.mark.parametrize("connection", ["residual", "admin"])
def test_a_deepened_model_is_deepened_again_after_training(connection, first_mix):
    flags = {"encoder_connection": connection, "encoder_added_layers": 1, "encoder_added_mix": first_mix}
    model = Case(flags=flags | {"encoder_layers": 2, "decoder_layers": 1}).perturbed()
    deeper = restore_model(deepen(checkpoint_of(model), 4, mix=True))
    torch.testing.assert_close(deeper(SOURCE, PREVIOUS), model(SOURCE, PREVIOUS), atol=1e-5, rtol=0)
    assert deeper.encoder.stack.config.added.layers == 3


@pytest.mark.slow
@pytest.mark.parametrize("check", testing.CHECKS)
def test_a_deepened_model_keeps_the_contract(check):
    flags = {"encoder_layers": 3, "decoder_layers": 1, "encoder_added_layers": 2, "encoder_added_mix": True}
    check(Case(flags=flags | {"encoder_connection": "attention_residual"}))


def test_a_masked_language_model_keeps_its_logits():
    checkpoint = store.load(FAMILIES / "lvbert.pt")
    deeper = deepen(checkpoint, checkpoint.model_flags["encoder_layers"] + 2, mix=True)
    models = [restore_model(each) for each in (checkpoint, deeper)]
    torch.testing.assert_close(*(model(PREVIOUS)[0] for model in models))
    torch.testing.assert_close(*(model.encoder(PREVIOUS) for model in models))


def test_a_sublayer_that_cannot_be_silenced_is_refused(monkeypatch):
    monkeypatch.setattr(FeedForward, "value_weights", lambda self: [])
    with pytest.raises(UserError, match="value_weights"):
        deepen(checkpoint_of(Case(flags={"encoder_layers": 1, "decoder_layers": 1}).perturbed()), 2)


def test_mistakes_are_refused(cli, toy_model, tmp_path):
    def outcome(model, layers, output=tmp_path / "new.pt"):
        return cli("deepen", model, "--encoder-layers", layers, "--output", output)

    assert outcome(toy_model, 2).refused("has 2 encoder layers")
    assert outcome(toy_model, 10**9).refused("lower --encoder-layers")
    assert outcome(toy_model, 3, output=toy_model).refused("already exists")
    assert outcome(FAMILIES / "language-model.pt", 9).refused("language model")
    assert not list(tmp_path.iterdir())
    with pytest.raises(UserError, match="--only-added does nothing"):
        Case(flags={"only_added": True}).build()


@pytest.mark.slow
def test_only_what_was_added_is_trained(cli, toy_data, toy_model, tmp_path):
    deep, lines = tmp_path / "deep.pt", (toy_data / "raw/test.en").read_text().splitlines()[:5]
    assert cli("deepen", toy_model, "--encoder-layers=4", "--connection=dlcl", "--output", deep).status == 0
    assert fairseq_ext.load(deep).translate(lines) == fairseq_ext.load(toy_model).translate(lines)
    assert "dlcl + dlcl" in cli("inspect", deep).out

    flags = f"--arch dlcl_transformer_tiny --finetune-from-model {deep} --only-added --weight-decay 0.1"
    before, after = store.load(deep), store.load(train(toy_data, tmp_path, flags))
    added = {
        name
        for name in before.weights
        if any(f"encoder.stack.{each}." in name for each in ("layers.2", "layers.3", "connection.mix"))
    }
    assert {name for name, each in before.weights.items() if not each.equal(after.weights[name])} == added
    assert len(after.optimizer_state["state"]) == len(added)


@pytest.mark.parametrize(
    ("connection", "kept"), [("residual", [0, 3]), ("deepnorm", [0, 3]), ("dlcl", [0, 1])]
)
def test_a_student_takes_its_teachers_layers(connection, kept):
    flags = {"encoder_layers": 1, "decoder_layers": 4, "decoder_connection": connection}
    teacher = Case(flags=flags | {"encoder_connection": "transparent"}).perturbed()
    checkpoint = with_decoder_layers(checkpoint_of(teacher), 2)
    for student, layers in (checkpoint, kept), (with_decoder_layers(checkpoint, 1), [0]):
        model = restore_model(student)
        assert model(SOURCE, PREVIOUS).isfinite().all()
        for ours, index in zip(model.decoder.stack.layers, layers, strict=True):
            torch.testing.assert_close(ours.state_dict(), teacher.decoder.stack.layers[index].state_dict())
        torch.testing.assert_close(model.decoder.embed.state_dict(), teacher.decoder.embed.state_dict())
