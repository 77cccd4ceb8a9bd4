"""Marian's models, such as OPUS-MT: a post-norm Transformer with its own sinusoids and an output bias."""

import torch
from torch.nn import functional as F

from fairseq_ext.checkpoints.importers.fairseq import our_names
from fairseq_ext.checkpoints.importers.settings import Flags, Settings, bart_flags, on_both_sides
from fairseq_ext.checkpoints.store import Weights
from fairseq_ext.nn.models import TWO_STACKS
from fairseq_ext.nn.vocabulary.embedding import FIRST_POSITION, sinusoids


def flags(settings: Settings) -> Flags:
    return bart_flags(settings) | on_both_sides(normalize_before=False) | {"sinusoids": "marian"}


def convert(theirs: Weights, flags: Flags) -> Weights:
    """Rename the weights. Stored positions that are not Marian's sinusoids are kept, and `flags` then says so."""
    weights = our_names(theirs)
    bias = weights.pop("final_logits_bias", torch.zeros(len(weights["decoder.output_projection.weight"])))
    weights["decoder.output_projection.bias"] = bias.flatten()
    for side in TWO_STACKS:
        name = f"{side}.embed.positions.weight"
        if (stored := weights.pop(name, None)) is not None:
            usual = sinusoids(FIRST_POSITION + len(stored), stored.size(1), "marian")[FIRST_POSITION:]
            if not torch.allclose(stored, usual, atol=1e-6):
                weights[name], flags[f"{side}_learned_pos"] = F.pad(stored, (0, 0, FIRST_POSITION, 0)), True
    return weights
