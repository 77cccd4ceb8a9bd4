"""Converts the flags and weights of stock fairseq, and of the DLCL and DeLighT authors' code, to ours."""

import re
from typing import Any, NamedTuple

import torch

from fairseq_ext.checkpoints.store import Weights
from fairseq_ext.utils.errors import UserError

_COMMON = """dropout attention_dropout activation_dropout encoder_normalize_before decoder_normalize_before
    encoder_learned_pos decoder_learned_pos share_all_embeddings share_decoder_input_output_embed
    adaptive_input adaptive_input_cutoff adaptive_input_factor adaptive_softmax_cutoff adaptive_softmax_factor
    adaptive_softmax_dropout tie_adaptive_weights tie_adaptive_proj"""
_TRANSFORMER = """encoder_embed_dim encoder_ffn_embed_dim encoder_attention_heads encoder_layerdrop
    decoder_embed_dim decoder_ffn_embed_dim decoder_attention_heads decoder_layerdrop
    activation_fn layernorm_embedding"""
_DLCL = """init_value weight_type encoder_learnable decoder_learnable normalize_learned_weight
    history_window_size history_dropout"""
_DELIGHT = "ffn_dropout pe_dropout glt_shuffle define_iclr norm_type"

# Placeholders, version marks, and the stock encoder's unused second copy of its weights.
_UNUSED = re.compile(
    r"(en|de)coder\.(version|embed_positions\._float_tensor|embed_tokens\.(map_layer\.)?_float_tensor)"
    r"|encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)"
)
# These apply in order. ATTENTION, CROSS and FEED stand for a sublayer's place in its layer.
_RENAMES = [
    (r"\.weights$", ".weight"),
    (r"\.embed_tokens\.(map_layer\.)?embeddings\.(\d+)\.(0\.)?weight", r".embed.table.tables.\2.weight"),
    (r"\.embed_tokens\.embeddings\.(\d+)\.1\.", r".embed.table.projections.\1."),
    (r"\.embed_tokens\.map_layer\.", ".embed.table."),
    (r"\.embed_tokens\.weight", ".embed.table.weight"),
    (r"\.embed_tokens\.dextra_layer\.", ".embed.unit."),
    (r"\.embed_positions\.", ".embed.positions."),
    (r"\.layernorm_embedding\.", ".embed.norm."),
    (r"\.project_out_dim\.", ".narrow."),
    (r"\.embed_out(\.weight)?$", ".output_projection.weight"),
    (r"coder\.layer_norm\.", "coder.stack.norm."),
    (r"\.history\.weight", ".stack.connection.weight"),
    (r"\.history\.layer_norms\.", ".stack.connection.norms."),
    (r"coder\.layers\.", "coder.stack.layers."),
    (r"\.layer_norms\.(\d)\.", r".\1.norm."),
    (r"\.self_attn_layer_norm\.", ".ATTENTION.norm."),
    (r"\.encoder_attn_layer_norm\.", ".CROSS.norm."),
    (r"\.final_layer_norm\.", ".FEED.norm."),
    (r"\.self_attn\.", ".ATTENTION.branch."),
    (r"\.encoder_attn\.", ".CROSS.branch."),
    (r"\.(fc[12])\.", r".FEED.branch.\1."),
    (r"\.activation_fn\.", ".FEED.branch.activation."),
    (r"\.dextra_layer(_sa)?\.", ".ATTENTION.branch.unit."),
    (r"\.(input|output)_layer\.", r".\1."),
    (r"\.dextra_layers\.", ".group_layers."),
    (r"(\.unit\.(input|output|group_layers\.\d+))\.(weight|bias)$", r"\1.linear.\3"),
    (r"\.normalization_fn\.", ".norm."),
    (r"\.act_fn\.", ".activation."),
    (r"\.out_proj\.", ".out."),
    (r"\.linear_kqv\.|\.in_proj_", ".qkv."),
    (r"\.linear_(q|kv)\.", r".\1."),
]


class Converted(NamedTuple):
    arch: str
    flags: dict[str, Any]
    weights: Weights


def _flatten(options: dict[str, Any]) -> dict[str, Any]:
    """Flatten the options that fairseq-hydra-train nests under each side."""
    flat = dict(options)
    for side in "encoder", "decoder":
        if isinstance(options.get(side), dict):
            flat |= {f"{side}_{name}": value for name, value in options[side].items()}
    return flat


def _rename(theirs: Weights, translation: bool) -> Weights:
    ours = {}
    for name, tensor in theirs.items():
        if not _UNUSED.fullmatch(name):
            for pattern, replacement in _RENAMES:
                name = re.sub(pattern, replacement, name)
            feed = "2" if translation and name.startswith("decoder") else "1"
            ours[name.replace("ATTENTION", "0").replace("CROSS", "1").replace("FEED", feed)] = tensor
    return ours


def _fuse_projections(weights: Weights) -> None:
    """Fuse q, k and v into one matrix for self-attention, and k and v for cross-attention."""
    for name in [name for name in weights if ".q_proj." in name]:
        parts = [name.replace(".q_proj.", f".{part}_proj.") for part in "qkv"]
        if not all(part in weights for part in parts):  # Loading will name what is missing.
            continue
        q, k, v = map(weights.pop, parts)
        crosses = ".1.branch." in name
        fused = {"q": q, "kv": torch.cat([k, v])} if crosses else {"qkv": torch.cat([q, k, v])}
        weights |= {name.replace(".q_proj.", f".{part}."): tensor for part, tensor in fused.items()}
    for name in [name for name in weights if ".1.branch.qkv." in name]:
        qkv = weights.pop(name)
        weights[name.replace(".qkv.", ".q.")] = qkv[: len(qkv) // 3].clone()
        weights[name.replace(".qkv.", ".kv.")] = qkv[len(qkv) // 3 :].clone()


def our_names(theirs: Weights) -> Weights:
    """Rename the weights of fairseq's layers, and fuse their projections."""
    weights = _rename(theirs, translation=any(name.startswith("encoder.") for name in theirs))
    _fuse_projections(weights)
    return weights


def _upgrade_simple_dlcl(weights: Weights) -> Weights:
    """Convert simple_dlcl, which stores N_k at index k - 1 and its matrix without the third axis."""

    def shifted(name: str) -> str:
        return re.sub(r"(?<=\.connection\.norms\.)\d+", lambda index: str(int(index[0]) + 1), name)

    return {
        shifted(name): tensor[..., None] if name.endswith(".connection.weight") else tensor
        for name, tensor in weights.items()
    }


def _flags(options: dict[str, Any], family: str, weights: Weights, sides: tuple[str, ...]) -> dict[str, Any]:
    names = _COMMON.split() + (_DELIGHT if family == "delight" else _TRANSFORMER).split()
    names += _DLCL.split() if family == "dlcl" else []
    names += [name for name in options if name.startswith("delight_")]
    flags = {name: options[name] for name in names if options.get(name) is not None}
    flags["activation_dropout"] = options.get("activation_dropout") or options.get("relu_dropout") or 0.0
    activation = options.get("act_type") or options.get("activation_fn") or "relu"
    flags["activation_fn"] = activation.replace("gelu_fast", "gelu_accurate")
    for name in "scale_embedding", "token_positional_embeddings":
        flags[name] = not options.get(f"no_{name}")
    if family != "delight" and options.get("share_all_embeddings"):
        flags["share_decoder_input_output_embed"] = True
    if family == "dlcl" and not options.get("normalize_learned_weight"):
        flags["history_window_size"] = -1  # The authors' window shaped only the initial weights.
    for side in sides:
        layers = {name.split(".")[3] for name in weights if name.startswith(f"{side}.stack.layers.")}
        flags |= {f"{side}_layers": len(layers), f"{side}_final_norm": f"{side}.stack.norm.weight" in weights}
        if not options.get(f"{side}_normalize_before"):
            flags |= {f"{side}_normalize_before": False, f"{side}_final_norm": True}
    return flags


def convert(options: dict[str, Any], theirs: Weights) -> Converted:
    """Convert a model. No weight is dropped, so one that has no place is refused when the model loads."""
    options = _flatten(options)
    source = str(options.get("arch") or options.get("_name"))
    family = next((name for name in ("dlcl", "delight", "transformer") if name in source), None)
    if family is None or not any(re.match(r"decoder\.layers\.0\.self_attn\.", name) for name in theirs):
        raise UserError(f"cannot import --arch {source}; only Transformer, DLCL and DeLighT models can be")
    for name in "cross_self_attention", "no_cross_attention":
        if options.get(name):
            raise UserError(
                f"cannot import a model trained with --{name.replace('_', '-')}, which we do not have"
            )

    translation = any(name.startswith("encoder.") for name in theirs)
    weights = our_names(theirs)
    if source.startswith("simple_dlcl"):
        weights = _upgrade_simple_dlcl(weights)
    flags = _flags(options, family, weights, ("encoder", "decoder") if translation else ("decoder",))
    if flags.get("share_decoder_input_output_embed") and not flags.get("adaptive_softmax_cutoff"):
        weights.setdefault("decoder.output_projection.weight", weights["decoder.embed.table.weight"])
    arch = "deep_transformer" if family == "transformer" else f"{family}_transformer"
    return Converted(arch if translation else f"{arch}_lm", flags, weights)
