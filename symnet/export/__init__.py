"""Roads out of symnet's own kernels: to ONNX, and to any array-API library."""
