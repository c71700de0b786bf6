"""Operators that both compute and communicate. The compiler expands each into plain collectives and computations."""
