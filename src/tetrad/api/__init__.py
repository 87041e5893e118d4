"""The public operations: their signatures, their docstrings and the checks of their arguments."""
