"""What the tests share: the float64 oracle, seeded inputs, checkpoint writers, and ways to run kernels on a CPU."""
