"""A standard ONNX model as a graph of GE's operators. `converters` has the table, and `walk` applies it."""
