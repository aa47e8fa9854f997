"""The terms themselves: immutable mirrors of TensorFlow's objects."""
