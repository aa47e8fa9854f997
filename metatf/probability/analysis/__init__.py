"""Traces a model, and follows the single elements of its tensors."""
