"""What is known of a tensor without running it."""
