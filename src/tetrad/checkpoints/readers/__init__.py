"""One reader for each tool that writes checkpoints. projections.py picks among them, by the tensors present."""
