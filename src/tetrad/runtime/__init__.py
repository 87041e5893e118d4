"""A checked call on its way to a backend. Start at calls.py."""
