"""Fused attention. The three operators are three spellings of one `AttentionArgs`."""
