"""A stand-in for CANN's `ge`, as strict as the real one is documented to be. Its device is ge_builder's CPU back end.

It takes lists or raw files only, knows GE's dtypes only, rounds `Tensor.data` to six decimals, and returns GE's status
codes. It refuses, drops and prunes nodes as GE's first passes do. Where a board's behaviour is unknown it assumes the
worst: it writes to no input, and reads weight files only at the first run.
"""
