"""Each kind of target, read as a program and written back."""
