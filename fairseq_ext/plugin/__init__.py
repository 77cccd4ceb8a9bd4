"""Registration with fairseq, and thin adapters to its interfaces. Importing fairseq imports this."""

import fairseq  # noqa: F401  # first, so that it is patched before anything builds on it

from fairseq_ext.plugin.registration import register_all

register_all()
