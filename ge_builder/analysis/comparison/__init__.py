"""Hold the ranks' numbers against the one-rank graph's, on given inputs and with rounding turned off."""
