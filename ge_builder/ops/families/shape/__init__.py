"""Operators that rearrange elements and compute none."""
