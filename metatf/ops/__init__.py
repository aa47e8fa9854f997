"""What TensorFlow's registry says about ops: schemas, signatures, attr values and traits."""
