"""Functional collectives."""
