"""`check_rule`: builds instances of a rule's pattern, rewrites them, and runs both on hard values."""
