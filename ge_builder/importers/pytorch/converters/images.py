"""Convolutions, pooling and the norms of images."""
