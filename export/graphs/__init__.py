"""Our networks as ONNX graphs, rewritten for inference."""
