"""`fairseq-ext run`: train a translation or language model, then score it."""
