"""Loading layers from checkpoints. Start at layers.py."""
