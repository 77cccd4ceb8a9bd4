"""Deep translation encoders for fairseq.

`load(path).translate(lines)` translates, and `fairseq_ext.nn` holds the models as plain torch modules.
The methods are in:

    DLCL                    nn/connections/dlcl.py
    DeLighT                 nn/sublayers/delight.py
    Sublayer reordering     nn/patterns.py; LV-BERT's search is nn/sublayers/supernet.py and ordering/evolution.py
    AEIUOrder               ordering/aeiuorder.py
"""

import importlib
from typing import TYPE_CHECKING, Any

from fairseq_ext.api import load
from fairseq_ext.startup import hook
from fairseq_ext.utils.version import __version__

if TYPE_CHECKING:
    from fairseq_ext.config import build_model, register_options, register_preset
    from fairseq_ext.nn import register_connection, register_norm, register_positions, register_sublayer
    from fairseq_ext.workflows.api import backtranslate, deepen, distill, prepare, run

__all__ = [
    "__version__",
    "backtranslate",
    "build_model",
    "deepen",
    "distill",
    "load",
    "prepare",
    "register_connection",
    "register_norm",
    "register_options",
    "register_positions",
    "register_preset",
    "register_sublayer",
    "run",
]


def __getattr__(name: str) -> Any:
    """Import a public name on first use, since most of them load torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = (
        "config"
        if name in ("build_model", "register_options", "register_preset")
        else "nn"
        if name.startswith("register_")
        else "workflows.api"
    )
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


hook.install()
