"""Index rules: which parts of its operands each part of an operator's result comes from.

One rule per operator gives partitioning, the proof and the operation count. `rule` says how to write one, and
`factors` is what those three read.
"""
