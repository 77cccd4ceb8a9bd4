"""Building the target's embedding table and the output layer from their options."""

from torch import nn

from fairseq_ext.nn.config import VocabularyConfig
from fairseq_ext.nn.ops.linear import Linear
from fairseq_ext.nn.vocabulary.adaptive_softmax import AdaptiveSoftmax
from fairseq_ext.nn.vocabulary.embedding import AdaptiveTable, lookup_table
from fairseq_ext.utils.defaults import EOS
from fairseq_ext.utils.errors import UserError

Table = nn.Embedding | AdaptiveTable


def _cutoffs(text: str | None, flag: str, size: int) -> list[int]:
    parts = (text or "").split(",")
    cutoffs = [int(part) for part in parts if part.strip().isdecimal()]
    in_order = len(cutoffs) == len(parts) and cutoffs == sorted(set(cutoffs))
    if not in_order or cutoffs[0] <= EOS or cutoffs[-1] >= size:
        raise UserError(f"{flag} is {text}, but must be rising numbers below the vocabulary size, {size}")
    return cutoffs


def target_table(config: VocabularyConfig, size: int, dim: int) -> Table:
    if not config.adaptive_input:
        return lookup_table(size, dim)
    cutoffs = _cutoffs(config.adaptive_input_cutoff, "--adaptive-input-cutoff", size)
    return AdaptiveTable(size, dim, cutoffs, config.adaptive_input_factor)


def output_layers(
    config: VocabularyConfig, table: Table, size: int
) -> tuple[Linear | None, nn.Module | None]:
    """Build an output matrix or an adaptive softmax. The other is None."""
    dim = table.embedding_dim
    if config.adaptive_softmax_cutoff:
        if config.output_bias:
            raise UserError("--output-bias contradicts --adaptive-softmax-cutoff; drop one")
        cutoffs = _cutoffs(config.adaptive_softmax_cutoff, "--adaptive-softmax-cutoff", size)
        tied = table if config.tie_adaptive_weights else None
        if tied is not None and (
            not isinstance(tied, AdaptiveTable) or [end for _, end in tied.bands[:-1]] != cutoffs
        ):
            raise UserError(
                "--tie-adaptive-weights needs --adaptive-input with the same cutoffs as the softmax"
            )
        dropout, factor = config.adaptive_softmax_dropout, config.adaptive_softmax_factor
        return None, AdaptiveSoftmax(size, dim, cutoffs, dropout, factor, tied, config.tie_adaptive_proj)

    projection = Linear(dim, size, bias=config.output_bias)
    if not config.share_decoder_input_output_embed:
        nn.init.normal_(projection.weight, std=dim**-0.5)
    elif isinstance(table, nn.Embedding):
        projection.weight = table.weight
    else:
        raise UserError("--adaptive-input has no single table to share; add --adaptive-softmax-cutoff")
    return projection, None
