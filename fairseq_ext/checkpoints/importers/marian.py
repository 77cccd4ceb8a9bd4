"""Marian's models, such as OPUS-MT: a post-norm Transformer with its own sinusoids and an output bias."""

import torch

from fairseq_ext.checkpoints.importers.fairseq import our_names
from fairseq_ext.checkpoints.importers.settings import LIMITS, Flags, Settings, bart_flags, on_both_sides
from fairseq_ext.checkpoints.store import Weights
from fairseq_ext.nn.models import TWO_STACKS
from fairseq_ext.nn.vocabulary.embedding import FIRST_POSITION, sinusoids
from fairseq_ext.utils.defaults import POSITIONS


def flags(settings: Settings) -> Flags:
    return bart_flags(settings) | on_both_sides(normalize_before=False) | {"sinusoids": "marian"}


def convert(theirs: Weights, flags: Flags) -> Weights:
    """Rename the weights. Stored sinusoids that float16 has rounded become learned positions, in `flags` too."""
    weights = our_names(theirs)
    bias = weights.pop("final_logits_bias", torch.zeros(len(weights["decoder.output_projection.weight"])))
    weights["decoder.output_projection.bias"] = bias.flatten()
    for side, limit in zip(TWO_STACKS, LIMITS, strict=True):
        name = f"{side}.embed.positions.weight"
        if (stored := weights.pop(name, None)) is None:
            continue
        # Fine-tuning builds a table for fairseq's usual limit, so sinusoids fill the rows up to that.
        table = sinusoids(FIRST_POSITION + max(len(stored), POSITIONS), stored.size(1), "marian")
        rows = table[FIRST_POSITION : FIRST_POSITION + len(stored)]
        if not torch.allclose(stored, rows, atol=1e-6):
            rows.copy_(stored)
            weights[name] = table
            flags |= {f"{side}_learned_pos": True, limit: len(table) - FIRST_POSITION}
    return weights
