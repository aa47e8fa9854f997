"""How terms are written: `mt`, operators, Python's arithmetic, and traced functions."""
