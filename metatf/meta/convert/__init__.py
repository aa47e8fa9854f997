"""Conversion both ways between terms and TensorFlow's objects."""
