"""Operators as ONNX nodes, for ONNX Runtime and for export."""
