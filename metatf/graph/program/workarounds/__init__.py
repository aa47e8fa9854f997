"""Keeps edited graphs clear of TensorFlow's own faults: those of Grappler, oneDNN and its gradients."""
