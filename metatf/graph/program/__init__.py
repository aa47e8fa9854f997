"""A whole program, whatever it was read from, and the one way to rebuild it."""
