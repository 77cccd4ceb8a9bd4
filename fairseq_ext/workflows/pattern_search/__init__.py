"""`fairseq-ext search`: from a trained supernet to the best pattern and its model."""
