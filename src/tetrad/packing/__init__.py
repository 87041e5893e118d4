"""Weights in the kernels' own order. That order is private and may change in any release: do not store it."""
