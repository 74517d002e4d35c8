"""Writing a policy as an ONNX file, and checking that file."""
