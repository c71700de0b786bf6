"""The proof that ranks compute what one rank computes, over the real numbers and with no weight's elements.

Each value of each graph becomes a formula (`terms`, `tensors`) over atoms: inputs, weights, and the results of
nonlinear operators. The one-rank graph's atoms are interned first (`atoms`), so a rank that computes part of the same
thing gets the same atoms at other coordinates. Equal formulas at the outputs are a proof. Otherwise `blame` finds the
first wrong node, and only a run in float64 whose outputs differ (`witness`) makes that a refutation.
"""

PROOF_TIMEOUT = 600.0
"""The seconds after which a proof is undecided, unless its caller allows more."""
