"""Collectives on NumPy arrays: `world().all_reduce(x)` and its siblings. Nothing here knows of graphs."""

from ge_builder.comm.communicator import Communicator
from ge_builder.comm.joining import world

__all__ = ["Communicator", "world"]
