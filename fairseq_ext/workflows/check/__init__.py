"""`fairseq-ext check`: whether this machine's devices compute what the plain code computes on a CPU."""
