"""A model of `nn` as ONNX graphs, for an exported folder and for decoding a checkpoint on a CPU."""
