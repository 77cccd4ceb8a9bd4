"""Deep translation encoders for fairseq.

`load(path).translate(lines)` translates; `fairseq_ext.nn` holds the models as plain torch modules.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from fairseq_ext.compat import hook
from fairseq_ext.defaults import Decoding

if TYPE_CHECKING:
    from fairseq_ext.translator import Translator

__version__ = "0.1.0"
__all__ = ["__version__", "load"]


def load(
    path: str | os.PathLike[str],
    *,
    data: str | os.PathLike[str] | None = None,
    device: str | None = None,
    precision: str = Decoding.precision,
) -> Translator:
    """Open a translation model. `data` is needed only by checkpoints that carry no vocabulary."""
    from fairseq_ext.translator import Translator

    return Translator(path, data=data, device=device, precision=precision)


hook.install()
