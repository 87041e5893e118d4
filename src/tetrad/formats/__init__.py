"""What quantized weights and inputs mean. Start at base.py; each format has a module, and catalog.py lists them."""
