"""`fairseq_ext.load`, which imports fairseq only for a checkpoint of one of fairseq's own architectures."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from fairseq_ext.utils.defaults import Decoding

if TYPE_CHECKING:
    from fairseq_ext.decoding.translator import Translator


def load(
    path: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    device: str | None = None,
    precision: str = Decoding.precision,
) -> Translator:
    """Open a translation model. `data` is needed only by checkpoints that carry no vocabulary."""
    from fairseq_ext.checkpoints import store
    from fairseq_ext.decoding.translator import Translator

    kind = Translator
    if not store.is_ours(store.load(Path(path))):
        from fairseq_ext.plugin import translator

        kind = translator.Translator
    return kind(path, data=data, device=device, precision=precision)
