"""What the plugins of serving engines share. Nothing here imports an engine.

settings.py reads a quantization config, and support.py says which layers stay with the engine. Its loader then fills
parameters that look like the checkpoint's: sources.py says which and what they mean, and parameters.py creates and
packs them. memory.py lets the packed matrix take over their allocation. From there on the plugin is an ordinary caller
of api/layer.py, and the engine owns the packed tensors.
"""
