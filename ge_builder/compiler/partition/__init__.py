"""The partitioner: one graph becomes one for each rank, by the operators' index rules alone.

A `layouts.Cut` says which indices of an axis or a factor each rank holds. A `rules.Way` runs one call on such parts,
and is right whatever the other calls do: where a consumer needs what a producer does not hold, `emit` gathers or
slices. So the rest only chooses. `regions` carries a cut along the rules, `tensor` picks the regions that
communicate least, and `sums` places their reductions. `batches` splits the batch and the tokens, and
`stages` cuts the pipeline.
"""
