"""Attention, and the operators that prepare its operands or merge its results."""
