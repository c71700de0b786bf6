"""Rank table files: reading every dialect, judging them as HCCL does, and writing them."""
