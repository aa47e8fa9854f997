"""Integrates blocks out of a model, with one module for each method."""
