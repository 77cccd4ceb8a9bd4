"""A Hugging Face model's config.json, and the flags that several families read from it alike."""

from typing import Any

from fairseq_ext.nn.models import TWO_STACKS
from fairseq_ext.utils.errors import UserError

Flags = dict[str, Any]
DROPOUTS = "dropout", "attention_dropout", "activation_dropout"
LIMITS = "max_source_positions", "max_target_positions"
_ACTIVATIONS = {
    **{name: name for name in ("relu", "gelu", "swish", "tanh", "sigmoid", "linear")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), "gelu_accurate"),
    "silu": "swish",
}


class Settings(dict[str, Any]):
    """The entries of config.json that are not null. Reading a missing one is the user's error."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        super().__init__({key: value for key, value in config.items() if value is not None})
        self.name = name

    def __missing__(self, key: str) -> Any:
        raise UserError(f"the config.json of {self.name} lacks {key}; add it")

    def lacking(self, part: str) -> UserError:
        return UserError(f"cannot import {self.name}: fairseq-ext lacks {part}; choose another model")

    def activation(self, theirs: str) -> str:
        if theirs not in _ACTIVATIONS:
            raise self.lacking(f"the {theirs} activation")
        return _ACTIVATIONS[theirs]


def on_both_sides(**flags: Any) -> Flags:
    return {f"{side}_{name}": value for side in TWO_STACKS for name, value in flags.items()}


def bart_flags(settings: Settings) -> Flags:
    """Read the sizes of a family that names them as BART does."""
    flags = on_both_sides(embed_dim=settings["d_model"])
    for side in TWO_STACKS:
        flags[f"{side}_layers"] = settings[f"{side}_layers"]
        flags[f"{side}_ffn_embed_dim"] = settings[f"{side}_ffn_dim"]
        flags[f"{side}_attention_heads"] = settings[f"{side}_attention_heads"]
    return flags | {
        **{name: settings.get(name, 0.0) for name in DROPOUTS},
        **dict.fromkeys(LIMITS, settings["max_position_embeddings"]),
        "activation_fn": settings.activation(settings["activation_function"]),
        "scale_embedding": settings["scale_embedding"],
    }
