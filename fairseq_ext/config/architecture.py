"""The flags that decide what a set of weights computes. A checkpoint fixes them for whoever continues from it."""

from collections.abc import Collection, Mapping
from typing import Any

from fairseq_ext.config.flags import LayoutConfig, each_flag
from fairseq_ext.nn.bert import BertConfig
from fairseq_ext.nn.config import DelightConfig, DlclConfig, EmbeddingConfig, StackConfig, VocabularyConfig
from fairseq_ext.nn.models import TWO_STACKS
from fairseq_ext.utils.errors import UserError
from fairseq_ext.utils.options import dashed

# Fields that act only at initialisation or in training. So does every kind of dropout.
_FREE = {
    *(
        "init_value",
        "init_std",
        "branch_init",
        "admin_init",
        "qk_norm_gain",
        "generator_divisor",
        "learnable",
    ),
    *("layerdrop", "checkpoint_activations", "compile_layers", "sandwich_coefficient"),
}
_CONFIGS = LayoutConfig, StackConfig, DlclConfig, DelightConfig, EmbeddingConfig, VocabularyConfig, BertConfig
DEFAULTS = {
    name: field.default
    for name, _, field in each_flag(TWO_STACKS, _CONFIGS)
    if field.name not in _FREE and "dropout" not in field.name
}
_TYING = (
    "share_all_embeddings",
    "share_decoder_input_output_embed",
    "tie_adaptive_weights",
    "tie_adaptive_proj",
)
# Those of fairseq's own Transformer that no weight's shape gives away.
_STOCK = ("activation_fn", "no_scale_embedding", "no_token_positional_embeddings", *_TYING)
_STOCK_BY_SIDE = ("attention_heads", "normalize_before")


def architecture_of(flags: Mapping[str, Any]) -> dict[str, Any]:
    """A flag that is newer than a checkpoint has its default. Two spellings of one model give the same."""
    if "fairseq_ext_format" not in flags:
        names = (*_STOCK, *(f"{side}_{name}" for side in TWO_STACKS for name in _STOCK_BY_SIDE))
        return {name: flags[name] for name in names if name in flags}
    absent = tuple(f"{side}_" for side in TWO_STACKS if f"{side}_pattern" not in flags)
    found = {
        name: flags.get(name, default) for name, default in DEFAULTS.items() if not name.startswith(absent)
    }
    for side in TWO_STACKS:
        if found.get(f"{side}_positions") in ("sinusoidal", "learned"):
            learned = found[f"{side}_learned_pos"] or found[f"{side}_positions"] == "learned"
            found |= {
                f"{side}_learned_pos": learned,
                f"{side}_positions": "learned" if learned else "sinusoidal",
            }
    return found


def growing_flags(flags: Mapping[str, Any]) -> set[str]:
    """Those that --grow-by may change."""
    side = "encoder" if "encoder_pattern" in flags else "decoder"
    return {f"{side}_layers", f"{side}_pattern"}


def require_same_architecture(
    stored: Mapping[str, Any], asked: Mapping[str, Any], checkpoint: object, free: Collection[str] = ()
) -> None:
    """`asked` are values of flags. Untying and pruning are allowed, since both keep the weights' meaning."""
    conflicts = [
        f"{dashed(name)} was {value} and is now {asked[name]}"
        for name, value in architecture_of(stored).items()
        if name in asked and name not in free and asked[name] != value
        if not (name in _TYING and value) and not (name.endswith("_layers_to_keep") and not value)
    ]
    if conflicts:
        raise UserError(
            f"the flags contradict the weights of {checkpoint}: {'; '.join(conflicts[:4])}; "
            "give its own --arch, and drop those flags"
        )
