"""Writes into a key or value cache."""
