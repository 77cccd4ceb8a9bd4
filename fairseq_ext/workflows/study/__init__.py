"""`fairseq-ext study`: train a list of systems at equal cost, and compare them."""
