"""Plain values that every other package shares: activations, routing forms, chips, limits, and argument checks."""
