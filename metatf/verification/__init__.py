"""Checks by running: that two targets compute the same, and that a rule keeps values."""

from metatf.verification.rule_check.checking import check_rule
from metatf.verification.verifying import verify

__all__ = ["check_rule", "verify"]
