"""The checkpoints that Tetrad saves. Users keep them, so every later release must load what this one writes."""
