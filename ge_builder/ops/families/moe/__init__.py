"""Mixture of experts: gating, routing and the matrix products of groups of rows."""
