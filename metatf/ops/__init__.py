"""What is true of op types: TensorFlow's registry, their effects, and the families that decode them."""
