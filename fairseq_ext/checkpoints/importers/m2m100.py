"""M2M-100 and NLLB: fairseq's pre-norm Transformer, still under fairseq's names."""

from fairseq_ext.checkpoints.importers.fairseq import our_names
from fairseq_ext.checkpoints.importers.settings import Flags, Settings, bart_flags, on_both_sides
from fairseq_ext.checkpoints.store import Weights


def flags(settings: Settings) -> Flags:
    return bart_flags(settings) | on_both_sides(normalize_before=True)


def convert(theirs: Weights, flags: Flags) -> Weights:
    """Rename the weights. Early files also hold the sinusoids, which transformers computes anew too."""
    return our_names({name: tensor for name, tensor in theirs.items() if ".embed_positions." not in name})
