"""What tests look at, and the faults that they switch on."""

calls = []
"""`(name, *arguments)` of each call that reached the engine."""
statuses = {}
"""By call name: the status to return instead of working."""
job = None
compiler_started = False
options = {}
"""Those of `ge_initialize`."""
