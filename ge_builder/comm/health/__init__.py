"""Failure detection: what each rank publishes of itself, and the watchdog of long waits."""
