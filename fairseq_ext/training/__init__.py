"""What we add to fairseq's trainer: optimisers, schedules, resuming, growth and guards."""

import fairseq  # noqa: F401  # first: importing it loads the plug-in, which needs these modules whole
