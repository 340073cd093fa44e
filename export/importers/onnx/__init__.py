"""Any ONNX network, with a description of how to run it."""
