"""Which calls the compiled kernels take, and with what arguments."""
