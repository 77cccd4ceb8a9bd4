"""Reading models that were trained elsewhere, with one module for each source."""
