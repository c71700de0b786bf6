"""Computing a call with NumPy: its operands, its kernel, a user's function, or the operators it expands to."""
