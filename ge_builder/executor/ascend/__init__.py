"""The `ascend` back end: hand graphs to CANN's own `ge` package, which compiles them and runs them on an NPU."""
