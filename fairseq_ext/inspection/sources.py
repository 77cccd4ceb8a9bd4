"""A summary of a checkpoint."""

import dataclasses
from pathlib import Path

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.loading import restore_model
from fairseq_ext.inspection.summary import Summary, summarize
from fairseq_ext.nn.costs import Lengths


def of_checkpoint(path: Path, lengths: Lengths) -> Summary:
    checkpoint = store.load(path)
    summary = summarize(restore_model(checkpoint), lengths, trained=True)
    record = checkpoint.record
    return dataclasses.replace(
        summary, updates=checkpoint.updates, origin=record.origin, reorderings=record.reorderings
    )
