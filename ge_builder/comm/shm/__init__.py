"""The shared-memory transport, and the collectives of one host on top of it."""
