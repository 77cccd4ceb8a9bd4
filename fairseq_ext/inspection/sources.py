"""A summary of a checkpoint."""

import dataclasses
from pathlib import Path

from fairseq_ext.checkpoints import store
from fairseq_ext.checkpoints.loading import restore_model
from fairseq_ext.inspection.summary import Summary, summarize
from fairseq_ext.nn.costs import Lengths


def of_checkpoint(path: Path, lengths: Lengths) -> Summary:
    state = store.load(path)
    summary = summarize(restore_model(state, path), lengths, trained=True)
    return dataclasses.replace(summary, updates=store.updates(state), reorderings=store.reorderings(state))
