"""The configuration of a stack and its embedding. Each `option` is also a flag of fairseq-train."""

import re
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fairseq_ext.nn.ops.activations import ACTIVATIONS
from fairseq_ext.utils.defaults import POSITIONS
from fairseq_ext.utils.options import NATURAL, POSITIVE, RATE, Part, Rule, between, one_of, option

T = TypeVar("T")
_DEPTH: Rule = (lambda depth: 2 <= depth <= 256, "between 2 and 256")
_GROUPS: Rule = (lambda groups: groups > 0 and groups.bit_count() == 1, "a power of two")
_WINDOW: Rule = (lambda size: size == -1 or size > 0, "above 0, or -1 for all")
_WEIGHT_TYPE: Rule = (
    lambda kind: bool(re.fullmatch(r"scalar(_[1-9][0-9]*)?|vector", kind)),
    "scalar, scalar_N or vector",
)

_DELIGHT = Part.sublayer("d")
_NARROW_TABLE = Part("--embedding dextra", lambda flags, _: flags["embedding"] == "dextra")
_DEXTRA = Part(_DELIGHT.name, lambda *model: _DELIGHT.present(*model) or _NARROW_TABLE.present(*model))
_SUPERNET = Part("a ? in --{side}-pattern", lambda flags, side: "?" in flags[f"{side}_pattern"])
_ADAPTIVE_INPUT = Part.flag("adaptive_input")
_ADAPTIVE_SOFTMAX = Part.flag("adaptive_softmax_cutoff")
_TRANSLATION = Part("a translation decoder", lambda flags, _: "x" in flags.get("decoder_pattern", ""))
_FINAL_NORM = Part(  # A post-norm stack has none, so switching it off there is no mistake.
    "--{side}-normalize-before",
    lambda flags, side: flags[f"{side}_normalize_before"] or not flags[f"{side}_final_norm"],
)
_POSITIONS = Part.flag("token_positional_embeddings")
_SINUSOIDS = Part(
    "--{side}-positions sinusoidal",
    lambda flags, side: (
        flags["token_positional_embeddings"]
        and not flags[f"{side}_learned_pos"]
        and flags[f"{side}_positions"] not in ("learned", "rotary", "bucketed")
    ),
)
_BUCKETS = Part(
    "--{side}-positions bucketed",
    lambda flags, side: flags.get("position_type", flags[f"{side}_positions"]) == "bucketed",
)
_DEEPENED = Part(
    "a translation model from `fairseq-ext deepen`",
    lambda flags, side: (
        _TRANSLATION.present(flags, side) and (flags["encoder_added_layers"] or flags["encoder_added_mix"])
    ),
)
_OUR_NORM = Part("--norm-type ln or rms", lambda flags, _: flags["norm_type"] in ("ln", "rms"))
_PLAIN_SCORES = Part("--no-qk-norm", lambda flags, _: not flags["qk_norm"])


def _any_sublayer(name: str, letters: str) -> Part:
    return Part(
        f"{name} in --{{side}}-pattern",
        lambda flags, side: any(each in flags[f"{side}_pattern"] for each in letters + "?"),
    )


_CONVOLVED, _SELF_ATTENTION = _any_sublayer("an s, d or f", "sdf"), _any_sublayer("an s or d", "sd")


def _has_heads(flags: Any, side: str) -> bool:
    headless = "fdx" if flags["light_cross_attention"] else "fd"
    return any(
        letter not in headless for letter in flags[f"{side}_pattern"] if letter.isalpha() or letter == "?"
    )


# Heads come with the size flags that a study gives to all its systems, DeLighT's single-head ones included.
_HEADS = Part("an s in --{side}-pattern", _has_heads, tolerated=True)


def _dropout(default: T, help: str, **facts: Any) -> T:
    return option(default, help, rule=RATE, changes="training", **facts)


@dataclass(frozen=True, kw_only=True)
class DlclConfig:
    part = Part.connection("dlcl")

    init_value: str = option(
        "avg", "DLCL's initial weights: avg or one", rule=one_of(("avg", "one")), changes="training"
    )
    weight_type: str = option(
        "scalar", "DLCL's weights per layer: scalar, scalar_N or vector", rule=_WEIGHT_TYPE
    )
    learnable: bool = option(
        True, "train DLCL's weights", flag="{side}_learnable", as_word=True, changes="training"
    )
    normalize_learned_weight: bool = option(False, "make each row of DLCL's weights a softmax", as_word=True)
    normalize_embedding: bool = option(False, "let DLCL normalise the embedding too", as_word=True)
    history_norm: bool = option(True, "keep the norms that DLCL adds")
    history_window_size: int = option(-1, "how many earlier outputs a layer reads (-1: all)", rule=_WINDOW)
    history_block_size: int = option(
        1, "mix only between blocks of this many layers", flag="{side}_history_block_size", rule=POSITIVE
    )
    history_dropout: float = _dropout(0.0, "dropout on each combination of layers")


@dataclass(frozen=True, kw_only=True)
class DelightConfig:
    part = _DELIGHT

    min_depth: int = option(4, "group layers in the first block", flag="delight_{s}_min_depth", rule=_DEPTH)
    max_depth: int = option(8, "group layers in the last block", flag="delight_{s}_max_depth", rule=_DEPTH)
    width_mult: float = option(
        2.0, "widening in the first block", flag="delight_{s}_width_mult", rule=POSITIVE
    )
    max_groups: int | None = option(
        None, "most groups in a layer (default: width / 32)", flag="delight_{s}_max_groups", rule=_GROUPS
    )
    dropout: float = _dropout(0.1, "dropout inside DExTra units", flag="delight_dropout", part=_DEXTRA)
    glt_shuffle: bool = option(True, "shuffle features between groups", part=_DEXTRA)
    define_iclr: bool = option(False, "use the DeFINE unit in place of DExTra", part=_DEXTRA)


@dataclass(frozen=True, kw_only=True)
class AddedConfig:
    """What `fairseq-ext deepen` added to a trained encoder."""

    part = Part("an encoder", lambda _, side: side == "encoder")

    layers: int = option(0, "top layers that `deepen` added", flag="encoder_added_layers", rule=NATURAL)
    mix: bool = option(False, "the mix that `deepen --connection dlcl` added", flag="encoder_added_mix")
    only_added: bool = option(False, "train only what `deepen` added", part=_DEEPENED, changes="training")


@dataclass(frozen=True, kw_only=True)
class StackConfig:
    layers: tuple[str, ...] = ("sf",) * 6  # each layer's sublayers, as letters of SUBLAYERS
    causal: bool = False
    memory_dim: int | None = None  # width of the encoder, in a translation decoder
    decoder_layers: tuple[str, ...] = ()  # the layers that read this stack, in a translation encoder

    connection: str = option("residual", "what a layer reads", flag="{side}_connection")
    normalize_before: bool = option(True, "pre-norm; without it, post-norm", flag="{side}_normalize_before")
    final_norm: bool = option(
        True,
        "end a pre-norm stack with a norm",
        flag="{side}_final_norm",
        part=_FINAL_NORM,
    )
    norm_type: str = option("ln", "the stack's norms: ln or rms")
    norm_eps: float = option(1e-5, "what the norms add to the variance", rule=POSITIVE, part=_OUR_NORM)
    bias: bool = option(True, "give the sublayers' projections biases; DExTra units always have them")
    positions: str = option(
        "sinusoidal", "sinusoidal, learned, relative, rotary or bucketed", flag="{side}_positions"
    )
    position_buckets: int = option(32, "buckets of distances", rule=between(4, 1024), part=_BUCKETS)
    position_reach: int = option(
        128, "distances from here on share the last bucket", rule=between(4, 65536), part=_BUCKETS
    )
    attention_scale: float | None = option(
        None,
        "factor on query times key (default: 1 / root of a head's width)",
        rule=POSITIVE,
        part=_PLAIN_SCORES,
    )
    qk_norm: bool = option(False, "attend by a learned gain times the cosine of query and key")
    qk_norm_gain: float = option(
        12.32,
        "QK-norm's initial gain; the paper takes log2(L^2 - L) for length L",
        rule=POSITIVE,
        part=Part.flag("qk_norm"),
        changes="training",
    )
    short_conv: bool = option(
        False, "add a convolution over neighbouring tokens to the input of s, d and f", part=_CONVOLVED
    )
    value_residual: bool = option(
        False, "mix the first self-attention's values into those of each later one", part=_SELF_ATTENTION
    )
    branch_init: str = option(
        "xavier",
        "each sublayer's output matrix at the start: xavier, scaled or zero",
        rule=one_of(("xavier", "scaled", "zero")),
        changes="training",
    )
    ode: str = option(
        "none",
        "run each layer as a Runge-Kutta step: none, rk2 or rk4",
        flag="{side}_ode",
        rule=one_of(("none", "rk2", "rk4")),
    )
    admin_init: str = option(
        "closed_form",
        "Admin's skip weights: closed_form, or profile on the first batch",
        rule=one_of(("closed_form", "profile")),
        part=Part.connection("admin"),
        changes="training",
    )
    attention_residual_blocks: int = option(
        8,
        "blocks of sublayers that attention residuals mix",
        rule=POSITIVE,
        part=Part.connection("attention_residual"),
    )
    embed_dim: int = option(512, "model width", flag="{side}_embed_dim", rule=POSITIVE)
    ffn_embed_dim: int = option(2048, "inner width of f", flag="{side}_ffn_embed_dim", rule=POSITIVE)
    ffn_scale: float = option(1.0, "factor on the output of f", flag="{side}_ffn_scale", rule=POSITIVE)
    gated_ffn: bool = option(
        False, "multiply the activation in f by a second projection", part=Part.sublayer("f")
    )
    attention_heads: int = option(
        8,
        "heads of s, x and c",
        flag="{side}_attention_heads",
        rule=POSITIVE,
        part=_HEADS,
    )
    head_dim: int | None = option(
        None,
        "width of a head of s and x (default: model width / heads)",
        flag="{side}_head_dim",
        rule=POSITIVE,
        part=_HEADS,
    )
    kernel_size: int = option(
        9, "taps of c", flag="{side}_kernel_size", rule=POSITIVE, part=Part.sublayer("c")
    )
    candidates: str = option(
        "csf", "the sublayers that a ? chooses from", flag="{side}_candidates", part=_SUPERNET
    )
    light_cross_attention: bool = option(
        False, "give x one head of half the width, as DeLighT does", part=_TRANSLATION
    )
    activation_fn: str = option(
        "relu", "activation of f and d", rule=one_of(ACTIVATIONS), aliases=("act_type",)
    )
    dropout: float = _dropout(0.1, "dropout on embeddings and sublayer outputs")
    ffn_dropout: float | None = _dropout(None, "dropout on the output of f (default: --dropout)")
    attention_dropout: float = _dropout(0.0, "dropout on attention weights")
    activation_dropout: float = _dropout(0.0, "dropout inside f", aliases=("relu_dropout",))
    layerdrop: float = _dropout(0.0, "chance of skipping a layer", flag="{side}_layerdrop")
    checkpoint_activations: bool = option(False, "recompute layers to save memory", changes="nothing")
    compile_layers: bool = option(False, "train each layer through torch.compile", changes="nothing")

    dlcl: DlclConfig = field(default_factory=DlclConfig)
    delight: DelightConfig = field(default_factory=DelightConfig)
    added: AddedConfig = field(default_factory=AddedConfig)
    extensions: tuple[object, ...] = ()  # an instance of each class that `register_options` was given

    def options(self, kind: type[T]) -> T:
        """Return the values of an extension's options for this stack."""
        return next((each for each in self.extensions if isinstance(each, kind)), None) or kind()

    @property
    def side(self) -> str:
        return "decoder" if self.causal else "encoder"


@dataclass(frozen=True, kw_only=True)
class EmbeddingConfig:
    max_positions: int = POSITIONS

    embedding: str = option(
        "lookup", "lookup, or dextra for a narrow table and a DExTra unit", rule=one_of(("lookup", "dextra"))
    )
    scale_embedding: bool = option(True, "multiply embeddings by the root of their width")
    token_positional_embeddings: bool = option(True, "add positions")
    learned_pos: bool = option(False, "learn the positions", flag="{side}_learned_pos", part=_POSITIONS)
    sinusoids: str = option(
        "fairseq",
        "frequencies and first position of the sinusoids: fairseq or marian",
        rule=one_of(("fairseq", "marian")),
        part=_SINUSOIDS,
    )
    start_symbol: str = option(
        "eos",
        "whose embedding the decoder starts from: eos or bos",
        rule=one_of(("eos", "bos")),
        part=_TRANSLATION,
    )
    output_scale: float = option(1.0, "factor on the decoder's output, before the logits", rule=POSITIVE)
    layernorm_embedding: bool = option(False, "normalise the sum of token and position")
    delight_emb_map_dim: int = option(128, "width of the narrow table", rule=POSITIVE, part=_NARROW_TABLE)
    delight_emb_depth: int = option(4, "group layers in the embedding", rule=_DEPTH, part=_NARROW_TABLE)
    delight_emb_width_mult: float = option(
        2.0, "widening in the embedding", rule=POSITIVE, part=_NARROW_TABLE
    )
    delight_emb_max_groups: int | None = option(
        None, "most groups in the embedding (default: width / 32)", rule=_GROUPS, part=_NARROW_TABLE
    )
    delight_emb_dropout: float = _dropout(0.1, "sentence dropout on the narrow table", part=_NARROW_TABLE)
    pe_dropout: float = _dropout(0.1, "sentence dropout after the embedding unit", part=_NARROW_TABLE)


@dataclass(frozen=True)
class VocabularyConfig:
    """Tied weights keep their meaning when they are untied, so the options that tie are `free_if` set."""

    share_all_embeddings: bool = option(False, "one table for source and target", free_if=bool)
    share_decoder_input_output_embed: bool = option(
        False, "use the target table as the output matrix", free_if=bool
    )
    output_bias: bool = option(False, "add a learned bias to the logits")
    adaptive_input: bool = option(False, "narrower target tables for rarer words")
    adaptive_input_cutoff: str | None = option(None, "band ends, as in 20000,60000", part=_ADAPTIVE_INPUT)
    adaptive_input_factor: float = option(
        4.0, "how much narrower each band is", rule=POSITIVE, part=_ADAPTIVE_INPUT
    )
    adaptive_softmax_cutoff: str | None = option(None, "use an adaptive softmax with these band ends")
    adaptive_softmax_factor: float = option(
        4.0, "how much narrower each band is", rule=POSITIVE, part=_ADAPTIVE_SOFTMAX
    )
    adaptive_softmax_dropout: float = _dropout(0.0, "dropout in the adaptive softmax", part=_ADAPTIVE_SOFTMAX)
    tie_adaptive_weights: bool = option(
        False, "share the adaptive input's tables with the softmax", part=_ADAPTIVE_SOFTMAX, free_if=bool
    )
    tie_adaptive_proj: bool = option(
        False, "share the adaptive input's projections too", part=_ADAPTIVE_SOFTMAX, free_if=bool
    )
