"""Other sizes for a traced graph: `set_shapes`, and the checks that a size may change."""
