"""Read and write elements by their indices."""
