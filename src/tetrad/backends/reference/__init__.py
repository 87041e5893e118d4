"""Every operation in plain PyTorch, in FP32 on exact weights. It decodes only the experts that are used."""
