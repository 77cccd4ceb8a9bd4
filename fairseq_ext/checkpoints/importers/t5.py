"""T5, and its gated variant of version 1.1 and Flan-T5."""

import re

import torch

from fairseq_ext.checkpoints.importers.fairseq import our_names
from fairseq_ext.checkpoints.importers.settings import DROPOUTS, LIMITS, Flags, Settings, on_both_sides
from fairseq_ext.checkpoints.store import Weights

# Early files hold this table, which the model never reads.
_UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
# These apply in order. `our_names` does the rest.
_RENAMES = [
    (r"\.block\.0\.layer\.0\.SelfAttention\.relative_attention_bias\.weight", ".stack.position_bias.table"),
    (r"\.block\.(\d+)\.layer\.(\d)\.layer_norm\.", r".stack.layers.\1.\2.norm."),
    (r"\.block\.(\d+)\.layer\.(\d)\.\w+\.", r".stack.layers.\1.\2.branch."),
    (r"\.final_layer_norm\.", ".stack.norm."),
    (r"\.([qkv])\.", r".\1_proj."),
    (r"\.o\.", ".out."),
]


def flags(settings: Settings) -> Flags:
    form = settings.get("feed_forward_proj", "relu")
    activation = "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
    # Before transformers 5, only the tying of the tables said whether the output is scaled.
    scaled = settings.get("scale_decoder_outputs", settings.get("tie_word_embeddings", True))
    return {
        **on_both_sides(
            embed_dim=settings["d_model"],
            ffn_embed_dim=settings["d_ff"],
            attention_heads=settings["num_heads"],
            head_dim=settings["d_kv"],
            positions="bucketed",
            normalize_before=True,
        ),
        **dict.fromkeys(DROPOUTS, settings.get("dropout_rate", 0.1)),
        **dict.fromkeys(LIMITS, settings.get("n_positions", 512)),
        "encoder_layers": settings["num_layers"],
        "decoder_layers": settings.get("num_decoder_layers", settings["num_layers"]),
        "position_buckets": settings.get("relative_attention_num_buckets", 32),
        "position_reach": settings.get("relative_attention_max_distance", 128),
        "activation_fn": settings.activation(settings.get("dense_act_fn", activation)),
        "gated_ffn": form.startswith("gated-"),
        "norm_type": "rms",
        "norm_eps": settings.get("layer_norm_epsilon", 1e-6),
        "bias": False,
        "attention_scale": 1.0,
        "scale_embedding": False,
        "output_scale": settings["d_model"] ** -0.5 if scaled else 1.0,
    }


def convert(theirs: Weights, flags: Flags) -> Weights:
    """Rename the weights, and fuse a gated feed-forward's two inputs."""
    theirs.pop(_UNUSED, None)
    weights = {}
    for name, tensor in theirs.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        weights[name] = tensor
    weights = our_names(weights)
    for name in [name for name in weights if name.endswith(".wo.weight")]:
        inputs = [name.replace(".wo.", f".{part}.") for part in ("wi", "wi_0", "wi_1")]  # The gate is wi_0.
        weights[name.replace(".wo.", ".fc2.")] = weights.pop(name)
        if found := [weights.pop(each) for each in inputs if each in weights]:
            weights[name.replace(".wo.", ".fc1.")] = torch.cat(found)
    return weights
