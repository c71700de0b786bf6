"""Quantisation: scaling to narrow dtypes and back, and matrix products of quantised operands."""
