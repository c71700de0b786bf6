"""Kernels that LLVM compiles for this processor. They know addresses, sizes and dtypes, and nothing of graphs."""
