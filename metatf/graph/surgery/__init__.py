"""Edits and questions that concern a whole model."""
