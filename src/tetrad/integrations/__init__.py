"""Tetrad inside other libraries. Each is imported only when it is used."""
