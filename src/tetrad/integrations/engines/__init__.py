"""What the plugins of serving engines share. Nothing here imports an engine.

An engine's loader fills parameters that look like the checkpoint's: sources.py says which, and what they mean.
memory.py lets the packed matrix take over their allocation. From there on the plugin is an ordinary caller of
api/layer_weights.py and api/layer.py, and the engine owns the packed tensors and the workspace.
"""
