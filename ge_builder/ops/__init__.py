"""Operators: each one's prototype, shape rule and computation, and the machinery that applies them. Internal."""
