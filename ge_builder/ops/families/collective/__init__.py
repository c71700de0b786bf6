"""Operators that exchange tensors between the ranks of a group."""
