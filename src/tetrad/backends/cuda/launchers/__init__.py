"""One launcher for each operation. base.py says how they work, and steps.py has the launches that they share."""
