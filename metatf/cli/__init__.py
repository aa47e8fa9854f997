"""The `metatf` command. Nothing here imports TensorFlow until a command starts its work."""

from metatf.cli.entry import main

__all__ = ["main"]
