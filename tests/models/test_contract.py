"""What every combination of pattern, connection and norm placement must do.

The cases come from the tables SUBLAYERS and CONNECTIONS, so a new entry in either is covered at once.
"""

import itertools
import random

import pytest
import torch

from fairseq_ext import testing
from fairseq_ext.config import presets
from fairseq_ext.nn import CONNECTIONS, SUBLAYERS
from fairseq_ext.utils.errors import UserError
from tests.helpers import NO_DROPOUT, PAD, SMALL, build, parsed, perturbed, sentences

LETTERS = "".join(SUBLAYERS).replace("x", "")


def random_patterns(seed):
    rng = random.Random(seed)
    decoder = [*rng.choices(LETTERS + "x", k=rng.randint(1, 5)), "x"]
    rng.shuffle(decoder)
    return "".join(rng.choices(LETTERS, k=rng.randint(1, 7))), "".join(decoder)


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


REFUSED = [("deepnorm", True), ("admin", True), ("attention_residual", False)]
WIRINGS = [pair for pair in itertools.product(CONNECTIONS, (True, False)) if pair not in REFUSED]
FIXED = [("ssfsff", "sxsxfsxff"), ("fsf|fsf", "fsxf"), (LETTERS, f"{LETTERS}x|x{LETTERS}")]
CASES = {
    f"{encoder}-{decoder}-{connection}-{'pre' if pre else 'post'}": flags_for(
        encoder, decoder, connection, pre
    )
    for index, (connection, pre) in enumerate(WIRINGS)
    for encoder, decoder in [*FIXED, random_patterns(2 * index)]
}
DLCL = f"--arch dlcl_transformer_toy {SMALL} {NO_DROPOUT}"
OPTIONS = [
    "--weight-type vector",
    "--weight-type scalar_4 --normalize-learned-weight True --history-window-size 2",
    "--history-window-size 2 --encoder-normalize-before",
    "--init-value one --encoder-learnable False --decoder-learnable False",
    "--no-history-norm",
    "--norm-type rms --layernorm-embedding",
    "--encoder-positions relative --decoder-positions relative --qk-norm",
    "--encoder-positions rotary --decoder-positions rotary --qk-norm --branch-init zero "
    "--encoder-normalize-before --decoder-normalize-before",
    "--encoder-positions rotary --decoder-positions learned --branch-init scaled",
    "--encoder-ode rk2 --decoder-ode rk4 --decoder-pattern sxfcxf --decoder-positions relative",
    "--encoder-connection residual --encoder-ode rk4 --encoder-normalize-before --decoder-ode rk2",
    "--normalize-embedding True",
    "--short-conv --value-residual --encoder-positions rotary --decoder-positions rotary --encoder-normalize-before",
    "--short-conv --value-residual --encoder-pattern dfcsdf --decoder-pattern dxfcsxdf --delight-dropout 0 "
    "--qk-norm --decoder-ode rk2 --decoder-positions relative --checkpoint-activations",
    "--encoder-positions bucketed --decoder-positions bucketed --position-buckets 8 --position-reach 12 --no-bias "
    "--norm-type rms --norm-eps 1e-6 --attention-scale 1 --gated-ffn --output-scale 0.5 --start-symbol bos "
    "--encoder-head-dim 6 --decoder-head-dim 10 --decoder-attention-heads 3",
    "--sinusoids marian --output-bias --start-symbol bos --share-all-embeddings --gated-ffn --activation-fn swish",
    "--encoder-positions bucketed --decoder-positions bucketed --encoder-pattern dfcs --decoder-pattern dxfcsx "
    "--delight-dropout 0 --no-bias --qk-norm --decoder-ode rk2 --decoder-head-dim 4",
    "--share-all-embeddings --encoder-learned-pos --decoder-learned-pos --layernorm-embedding",
    "--decoder-embed-dim 16 --activation-fn prelu --no-scale-embedding",
    "--checkpoint-activations --light-cross-attention",
    "--embedding dextra --delight-emb-map-dim 16 --delight-dropout 0 --delight-emb-dropout 0 --pe-dropout 0",
]
CASES |= {options: f"{DLCL} {options}" for options in OPTIONS}
CASES |= {arch: f"--arch {arch} {SMALL}" for arch in presets.TRANSLATION if arch.endswith("_tiny")}
LM_CASES = {
    f"{connection}-{pre}": f"--arch deep_transformer_lm --decoder-embed-dim 32 --decoder-ffn-embed-dim 48 "
    f"--decoder-pattern {LETTERS} --decoder-connection {connection} --{'' if pre else 'no-'}decoder-normalize-before"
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


@pytest.mark.sampled(7)
@every_case
@pytest.mark.parametrize("check", testing.CHECKS)
def test_the_contract(check, flags):
    given = vars(parsed(flags))
    check(testing.Case(given.pop("arch"), given))


@pytest.mark.parametrize("options", OPTIONS)
def test_step_by_step_decoding_through_fairseqs_interface(options):
    model = perturbed(build(f"{DLCL} {options}"))
    check_step_by_step(model.decoder, model.encoder(SOURCE), model.encoder.reorder_encoder_out)


@pytest.mark.parametrize("flags", LM_CASES.values(), ids=LM_CASES)
def test_a_language_model_is_causal(flags):
    check_step_by_step(perturbed(build(flags)).decoder, None, lambda nothing, _: nothing)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--encoder-connection deepnorm --encoder-normalize-before", "deepnorm is post-norm"),
        ("--decoder-connection transparent", "transparent mixes an encoder's layers"),
        ("--encoder-connection dense --encoder-layers 49", "dense with pre-norm"),
        ("--encoder-connection admin --encoder-normalize-before", "admin is post-norm"),
        ("--encoder-connection attention_residual --no-encoder-normalize-before", "is pre-norm"),
        ("--encoder-connection deepnorm --encoder-ode rk2", "residual or dlcl"),
        ("--encoder-ode rk4 --encoder-layers 40", "overflows"),
        ("--encoder-positions alibi", "choose from sinusoidal, learned, relative, rotary"),
        ("--encoder-positions rotary --encoder-learned-pos", "contradicts"),
        ("--encoder-positions rotary --encoder-attention-heads 32", "pairs of channels"),
        ("--norm-type batch", "choose from ln, rms"),
        ("--qk-norm --attention-scale 1", "does nothing without --no-qk-norm"),
        ("--position-buckets 8", "does nothing without --.*-positions bucketed"),
        ("--decoder-positions bucketed --position-reach 16", "too short"),
        ("--encoder-positions bucketed --encoder-pattern cf", "acts in self-attention"),
        ("--encoder-positions rotary --decoder-positions rotary --sinusoids marian", "does nothing without"),
        ("--output-bias --adaptive-softmax-cutoff 20", "contradicts"),
        ("--qk-norm-gain 3", "does nothing without --qk-norm"),
        ("--admin-init profile", "does nothing without"),
        ("--encoder-pattern ?f --encoder-candidates sx", "--encoder-candidates"),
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
