"""Quantised models: integer weights that are computed when they are read, and the operators that use them."""
