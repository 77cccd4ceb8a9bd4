"""What every combination of pattern, connection and norm placement must do.

The cases come from the tables SUBLAYERS and CONNECTIONS, so a new entry in either is covered at once.
"""

import io
import itertools
import random

import pytest
import torch
from torch.nn import functional as F

from fairseq_ext.config import presets
from fairseq_ext.nn import CONNECTIONS, SUBLAYERS
from fairseq_ext.nn.supernet import off_path_parameters
from fairseq_ext.plugin.loading import build_model, numbered_dictionary
from fairseq_ext.utils.errors import UserError
from tests.helpers import EOS, NO_DROPOUT, PAD, SMALL, VOCABULARY, build, perturbed, sentences

OWN = "".join(SUBLAYERS).replace("x", "")


def random_patterns(seed):
    rng = random.Random(seed)
    decoder = [*rng.choices(OWN + "x", k=rng.randint(1, 5)), "x"]
    rng.shuffle(decoder)
    return "".join(rng.choices(OWN, k=rng.randint(1, 7))), "".join(decoder)


def flags_for(encoder, decoder, connection, pre_norm):
    norm = "" if pre_norm else "no-"
    flags = (
        f"--arch deep_transformer {SMALL} {NO_DROPOUT} --encoder-pattern {encoder} --decoder-pattern {decoder} "
        f"--encoder-connection {connection} --decoder-connection {connection.replace('transparent', 'fusion')} "
        f"--{norm}encoder-normalize-before --{norm}decoder-normalize-before"
    )
    for side, pattern in ("enc", encoder), ("dec", decoder):
        if "d" in pattern:
            flags += (
                f" --delight-{side}-min-depth 2 --delight-{side}-max-depth 3 --delight-{side}-max-groups 2"
            )
            flags += " --delight-dropout 0"
    return flags


WIRINGS = [pair for pair in itertools.product(CONNECTIONS, (True, False)) if pair != ("deepnorm", True)]
FIXED = [("sfsf", "sxfsxf"), ("ssfsff", "sxsxfsxff"), ("fsf|fsf", "fsxf"), (OWN, f"{OWN}x|x{OWN}")]
CASES = {
    f"{encoder}-{decoder}-{connection}-{'pre' if pre else 'post'}": flags_for(
        encoder, decoder, connection, pre
    )
    for index, (connection, pre) in enumerate(WIRINGS)
    for encoder, decoder in [*FIXED, random_patterns(2 * index), random_patterns(2 * index + 1)]
}
DLCL = f"--arch dlcl_transformer_toy {SMALL} {NO_DROPOUT}"
OPTIONS = [
    "--weight-type vector",
    "--weight-type scalar_4 --normalize-learned-weight True --history-window-size 2",
    "--history-window-size 2 --encoder-normalize-before",
    "--init-value one --encoder-learnable False --decoder-learnable False",
    "--no-history-norm",
    "--normalize-embedding True",
    "--share-all-embeddings --encoder-learned-pos --decoder-learned-pos --layernorm-embedding",
    "--decoder-embed-dim 16 --activation-fn prelu --no-scale-embedding",
    "--checkpoint-activations --light-cross-attention",
    "--embedding dextra --delight-emb-map-dim 16 --delight-dropout 0 --delight-emb-dropout 0 --pe-dropout 0",
]
CASES |= {options: f"{DLCL} {options}" for options in OPTIONS}
CASES |= {arch: f"--arch {arch} {SMALL}" for arch in presets.TRANSLATION if arch.endswith("_tiny")}
LM_CASES = {
    f"{connection}-{pre}": f"--arch deep_transformer_lm --decoder-embed-dim 32 --decoder-ffn-embed-dim 48 "
    f"--decoder-pattern {OWN} --decoder-connection {connection} --{'' if pre else 'no-'}decoder-normalize-before"
    for connection, pre in WIRINGS
    if connection != "transparent"
}

SOURCE_LENGTHS, TARGET_LENGTHS = [11, 4, 1], [5, 19, 2]
SOURCE, PREVIOUS = sentences(SOURCE_LENGTHS, left=True), sentences(TARGET_LENGTHS, left=False, seed=1)
every_case = pytest.mark.parametrize("flags", CASES.values(), ids=CASES)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def check_step_by_step(decoder, encoder_out, reorder):
    """Also shuffles the batch midway, as a search does."""
    full, state, order = decoder(PREVIOUS, encoder_out)[0], {}, torch.arange(3)
    for length in range(1, PREVIOUS.size(1) + 1):
        if length == 3:
            order = torch.tensor([2, 1, 1, 0])
            decoder.reorder_incremental_state(state, order)
            encoder_out = reorder(encoder_out, order)
        step = decoder(PREVIOUS[order, :length], encoder_out, state)[0][:, 0]
        real = PREVIOUS[order, length - 1] != PAD
        close(step[real], full[order, length - 1][real])


@every_case
def test_step_by_step_decoding_equals_the_full_pass(flags):
    model = perturbed(build(flags))
    check_step_by_step(model.decoder, model.encoder(SOURCE), model.encoder.reorder_encoder_out)


@pytest.mark.parametrize("flags", LM_CASES.values(), ids=LM_CASES)
def test_a_language_model_is_causal(flags):
    check_step_by_step(perturbed(build(flags)).decoder, None, lambda nothing, _: nothing)


@every_case
@torch.no_grad()
def test_padding_changes_nothing(flags):
    model = perturbed(build(flags))
    right_padded = torch.stack([row.roll(length) for row, length in zip(SOURCE, SOURCE_LENGTHS, strict=True)])
    batched = [model(source, None, PREVIOUS)[0] for source in (SOURCE, right_padded)]
    for row, (source_length, length) in enumerate(zip(SOURCE_LENGTHS, TARGET_LENGTHS, strict=True)):
        alone = model(SOURCE[row, None, -source_length:], None, PREVIOUS[row, None, :length])[0][0]
        for logits in batched:
            close(logits[row, :length], alone)


@every_case
def test_no_parameter_is_dead(flags):
    model = perturbed(build(flags)).train()
    logits = model(SOURCE, None, PREVIOUS)[0]
    F.cross_entropy(logits.flatten(0, 1), PREVIOUS.roll(-1, 1).flatten(), ignore_index=PAD).backward()
    resting = set(off_path_parameters(model))  # a supernet's, off this update's path
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad and p not in resting}
    assert [name for name, grad in trained.items() if grad is None or not grad.any()] == []
    assert all(grad.isfinite().all() for grad in trained.values())


@every_case
@torch.no_grad()
def test_save_and_load(flags):
    model, stream = perturbed(build(flags)), io.BytesIO()
    torch.save({"args": model.args, "model": model.state_dict()}, stream)
    state = torch.load(io.BytesIO(stream.getvalue()), weights_only=True)
    loaded = build_model(state["args"], [numbered_dictionary(VOCABULARY)]).eval()
    loaded.load_state_dict(state["model"])
    assert torch.equal(loaded(SOURCE, None, PREVIOUS)[0], model(SOURCE, None, PREVIOUS)[0])


@every_case
def test_it_learns_from_its_source(flags):
    """Every target starts alike, so getting the first word right takes the source."""
    model = build(flags)
    source = torch.tensor([[word, word + 8, EOS] for word in range(4, 10)])
    target = source + torch.tensor([20, 20, 0])
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, betas=(0.9, 0.98), fused=True)
    for _ in range(150):
        logits = model(source, None, target.roll(1, 1))[0]
        if torch.equal(logits.argmax(-1), target):
            break
        optimizer.zero_grad()
        F.cross_entropy(logits.flatten(0, 1), target.flatten()).backward()
        optimizer.step()
    assert torch.equal(logits.argmax(-1), target)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--encoder-connection deepnorm --encoder-normalize-before", "deepnorm is post-norm"),
        ("--decoder-connection transparent", "transparent mixes an encoder's layers"),
        ("--encoder-connection dense --encoder-layers 49", "dense with pre-norm"),
        ("--encoder-connection skip", "choose from residual, dlcl"),
        ("--encoder-pattern sxf", "--encoder-pattern has x"),
        ("--decoder-pattern sf", "--decoder-pattern has no x"),
        ("--encoder-pattern cf --encoder-kernel-size 4", "has no centre"),
        ("--encoder-pattern sfq", "character 3"),
        ("--encoder-pattern sf --encoder-sandwich-coefficient 1", "contradicts"),
        ("--encoder-pattern sfsf --encoder-layers 3", "do not make 3 equal layers"),
        ("--encoder-sandwich-coefficient 6", "from 0 to 5"),
        ("--encoder-pattern df --delight-enc-min-depth 9", "min-depth 9 is above"),
        (
            "--encoder-pattern df --delight-enc-max-groups 64 --delight-enc-min-depth 12 --delight-enc-max-depth 12",
            "groups",
        ),
        ("--encoder-pattern df --delight-enc-scaling uniform", "equal minimum and maximum"),
        ("--weight-type vector", "does nothing without --encoder-connection dlcl"),
        ("--delight-dec-max-depth 5 --encoder-pattern df", "does nothing without a d in --decoder-pattern"),
        ("--encoder-connection dlcl --weight-type scalar_5", "does not divide"),
        ("--encoder-connection dlcl --encoder-layers-to-keep 0,1", "cannot prune under dlcl"),
        ("--encoder-attention-heads 5", "--encoder-attention-heads 5 does not divide"),
        ("--share-all-embeddings --decoder-embed-dim 16", "equal widths"),
        ("--delight-emb-out-dim 64", "contradicts --encoder-embed-dim 32"),
        ("--dropout 1.5", "--dropout is 1.5"),
        ("--encoder-layers 0", "--encoder-layers is 0"),
        ("--encoder-layers 1000000000", "between 1 and"),
        ("--adaptive-softmax-cutoff 30,20", "rising numbers"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, words):
    with pytest.raises(UserError, match=words):
        build(f"--arch deep_transformer {SMALL} {flags}")
