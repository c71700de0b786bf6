"""Operators that combine or rank the elements along axes."""
