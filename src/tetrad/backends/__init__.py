"""The backends, which never import each other and are loaded on first use. operations.py says what each provides."""
