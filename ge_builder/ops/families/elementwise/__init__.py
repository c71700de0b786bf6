"""Arithmetic on each element."""
