"""What fairseq 0.12.2 needs on today's Python and torch. `patches.py` lists all of it.

These modules are loaded while fairseq is being imported, so they import fairseq only inside functions.
"""
