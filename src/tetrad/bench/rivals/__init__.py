"""Other libraries, driven through the same cases. Each is imported only when it is asked for."""
