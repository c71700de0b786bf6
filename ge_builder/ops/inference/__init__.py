"""Shape rules applied to calls and graphs, the pieces that rules share, and the checks of a call."""
