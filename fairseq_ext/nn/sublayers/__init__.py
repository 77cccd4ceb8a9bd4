"""The sublayers by their letter in a pattern, and the norm, dropout and skip path around each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fairseq_ext.nn.config import StackConfig
from fairseq_ext.nn.connections.base import Connection
from fairseq_ext.nn.context import Context
from fairseq_ext.nn.ops.dropout import Dropout
from fairseq_ext.nn.ops.norms import QkNorm, build_norm
from fairseq_ext.nn.positions import positions_of
from fairseq_ext.nn.sublayers.attention import CrossAttention, SelfAttention
from fairseq_ext.nn.sublayers.branch import Branch
from fairseq_ext.nn.sublayers.convolution import DynamicConvolution, ShortConvolution
from fairseq_ext.nn.sublayers.delight import DExTra, block_scale, default_max_groups
from fairseq_ext.nn.sublayers.feed_forward import FeedForward, GatedFeedForward
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.registry import Registry


def _heads(config: StackConfig) -> int:
    if config.embed_dim % config.attention_heads:
        raise UserError(
            f"--{config.side}-attention-heads {config.attention_heads} does not divide the width "
            f"{config.embed_dim}; change one of them"
        )
    return config.attention_heads


def _attention_heads(config: StackConfig) -> int:
    return config.attention_heads if config.head_dim else _heads(config)


def _attention_options(config: StackConfig) -> dict[str, Any]:
    """Return the arguments that s, x and d share. QK-norm's gain takes the place of the scale."""
    if config.qk_norm:
        return {"bias": config.bias, "qk_norm": QkNorm(config.qk_norm_gain)}
    return {"bias": config.bias, "scale": config.attention_scale}


def _self_attention(config: StackConfig, ordinal: int) -> Branch:
    return SelfAttention(
        config.embed_dim,
        _attention_heads(config),
        config.attention_dropout,
        causal=config.causal,
        head_dim=config.head_dim,
        positions=positions_of(config),
        value_residual=config.value_residual,
        **_attention_options(config),
    )


def _cross_attention(config: StackConfig, ordinal: int) -> Branch:
    if config.memory_dim is None:
        raise UserError(
            f"--{config.side}-pattern has x, but this stack has no encoder to attend to; remove it"
        )
    light = config.light_cross_attention
    heads = 1 if light else _attention_heads(config)
    return CrossAttention(
        config.embed_dim,
        config.memory_dim,
        heads,
        config.attention_dropout,
        light=light,
        head_dim=config.head_dim,
        **_attention_options(config),
    )


def _feed_forward(config: StackConfig, ordinal: int) -> Branch:
    return (GatedFeedForward if config.gated_ffn else FeedForward)(
        config.embed_dim,
        config.ffn_embed_dim,
        config.activation_fn,
        config.activation_dropout,
        bias=config.bias,
    )


def _convolution(config: StackConfig, ordinal: int) -> Branch:
    if not config.causal and config.kernel_size % 2 == 0:
        raise UserError(f"--encoder-kernel-size {config.kernel_size} has no centre; use an odd size")
    return DynamicConvolution(
        config.embed_dim, _heads(config), config.kernel_size, causal=config.causal, bias=config.bias
    )


def _delight_attention(config: StackConfig, ordinal: int) -> Branch:
    dim, delight, prefix = config.embed_dim, config.delight, f"--delight-{config.side[:3]}"
    if delight.min_depth > delight.max_depth:
        raise UserError(
            f"{prefix}-min-depth {delight.min_depth} is above {prefix}-max-depth {delight.max_depth}"
        )
    blocks = "".join(config.layers).count("d")
    block = min(ordinal, blocks - 1)  # An added layer has the size of the top one.
    depth, width_mult = block_scale(block, blocks, delight.min_depth, delight.max_depth, delight.width_mult)
    unit = DExTra(
        dim,
        dim // 2,
        inner=dim // 2,
        depth=depth,
        width_mult=width_mult,
        max_groups=delight.max_groups or default_max_groups(dim),
        activation=config.activation_fn,
        dropout=delight.dropout,
        shuffle=delight.glt_shuffle,
        define=delight.define_iclr,
    )
    return SelfAttention(
        dim,
        1,
        config.attention_dropout,
        causal=config.causal,
        unit=unit,
        positions=positions_of(config),
        value_residual=config.value_residual,
        **_attention_options(config),
    )


class Kind(NamedTuple):
    name: str
    build: Callable[[StackConfig, int], Branch]  # The int counts the earlier sublayers of its letter.


SUBLAYERS: Registry[Kind] = Registry(
    "sublayer",
    {
        "s": Kind("self-attention", _self_attention),
        "x": Kind("cross-attention", _cross_attention),
        "f": Kind("feed-forward", _feed_forward),
        "c": Kind("dynamic convolution", _convolution),
        "d": Kind("DeLighT attention", _delight_attention),
    },
)


def register_sublayer(letter: str, name: str, build: Callable[[StackConfig, int], Branch]) -> None:
    """Add a letter to patterns. `build` is given the stack's config, and how many of its letter come before."""
    if len(letter) != 1 or not letter.isalpha():
        raise UserError(f"a sublayer is named by one letter, not {letter!r}")
    SUBLAYERS.register(letter, Kind(name, build))


class Sublayer(nn.Module):
    """A branch G with its norm, dropout and skip path.

    Pre-norm is x + s Drop(G(LN(x))), and post-norm LN(a x + s Drop(G(x))). Only DeepNorm has a != 1.
    """

    def __init__(self, letter: str, config: StackConfig, ordinal: int, connection: Connection) -> None:
        super().__init__()
        self.letter, self.ordinal = letter, ordinal
        self.normalize_before = config.normalize_before
        self.residual_scale = connection.residual_scale
        self.branch_scale = config.ffn_scale if letter == "f" else 1.0
        self.norm = build_norm(config)
        convolves = config.short_conv and letter in "sdf"
        self.conv = ShortConvolution(config.embed_dim, config.causal) if convolves else None
        self.branch = SUBLAYERS[letter].build(config, ordinal)
        self.scale_initial_weights(config, connection)
        rate = config.ffn_dropout if letter == "f" else None
        self.dropout = Dropout(config.dropout if rate is None else rate)

    def scale_initial_weights(self, config: StackConfig, connection: Connection) -> None:
        """Apply DeepNorm's gain and --branch-init, whose `scaled` is GPT-2's 1 / sqrt(number of sublayers)."""
        weights = [weight.detach() for weight in self.branch.value_weights()]
        for weight in weights:
            weight.mul_(connection.init_gain)
        if weights and config.branch_init != "xavier":
            weights[-1].mul_(0 if config.branch_init == "zero" else len("".join(config.layers)) ** -0.5)

    @property
    def active(self) -> "Sublayer":
        """The sublayer that runs here: this one, where a supernet's `Choice` gives its chosen candidate."""
        return self

    def forward(self, x: Tensor, context: Context, skip_path: bool = True) -> Tensor:
        h = self.norm(x) if self.normalize_before else x
        out = self.branch(h if self.conv is None else self.conv(h, context), context)
        if not skip_path:
            out = self.dropout(out, context.packing)
            return out if self.branch_scale == 1 else out * self.branch_scale
        if self.normalize_before:
            return self.dropout.add(out, x, self.branch_scale, context.packing)
        residual = x if self.residual_scale == 1 else x * self.residual_scale
        return self.norm(self.dropout.add(out, residual, self.branch_scale, context.packing))


class Layer(nn.ModuleList):
    """Sublayers in sequence: the unit that a connection, LayerDrop and recomputation see."""

    def forward(self, x: Tensor, context: Context) -> Tensor:
        for sublayer in self:
            x = sublayer(x, context)
        return x
