"""The former home of `notation/operator.py`."""

from metatf.meta.notation.operator import TFlowMetaOperator
from metatf.meta.notation.operator import token_for as new_token

__all__ = ["TFlowMetaOperator", "new_token"]
