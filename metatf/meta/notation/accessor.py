"""`mt`: TensorFlow's and TensorFlow Probability's names, giving terms."""

from __future__ import annotations

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

from metatf import _tf
from metatf.meta.convert.conversion import metatize
from metatf.meta.notation.operator import TFlowMetaOperator
from metatf.meta.notation.tracing import traced
from metatf.meta.terms.core import TFlowMetaOp, TFlowMetaTensor, hooks
from metatf.meta.terms.symbol import TFlowMetaOpDef, TFlowMetaSymbol, TFlowMetaTensorShape
from metatf.ops.library import MetaOpDefLibrary, suggestion

_CLASSES = {term.base: term for term in (TFlowMetaTensor, TFlowMetaOp, TFlowMetaTensorShape)}
_MISSING = object()
_MODULES = ("nn", "math", "linalg", "random", "image", "signal", "strings")
"""Where to look for a name that is not found, for the error to suggest."""


def _probability() -> Iterator[ModuleType]:
    """TensorFlow Probability takes seconds to import, so that waits until a name is not found elsewhere."""
    import tensorflow_probability as tfp

    yield from (tfp, tfp.distributions)


class TFlowMetaAccessor:
    """Gives terms: `mt(obj)` for an object, `mt.matmul` for a raw op, `mt.nn.softplus` for any function."""

    def __init__(self, namespace: ModuleType | list[ModuleType] | None = None) -> None:
        self._namespaces = namespace if isinstance(namespace, list | None) else [namespace]

    @property
    def namespaces(self) -> list[ModuleType]:
        """Where names are looked up, in order."""
        return self._namespaces or [tf.raw_ops, tf, *_probability()]

    def __call__(self, obj: object) -> Any:
        """The term for an object; or, for a Python function of tensors, a function of terms."""
        if obj is tf.gradients or obj is tf.compat.v1.gradients:  # tracing would cut `ys` off from `xs`
            return self.gradients
        if callable(obj) and not isinstance(obj, TFlowMetaSymbol | _tf.ConcreteFunction):
            return traced(obj)
        return metatize(obj)

    def gradients(self, ys: object, xs: object, grad_ys: object = None, **options: object) -> list[Any]:
        """`tf.gradients` for terms: the derivative of the sum of `ys` by each of `xs`, or `None`."""
        return hooks.gradients(ys, xs, grad_ys, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_namespaces":
            raise AttributeError(name)
        found = next((found for found in self._candidates(name) if found is not _MISSING), _MISSING)
        if found is _MISSING:
            inner = [f"mt.{module}.{name}" for module in _MODULES if hasattr(getattr(tf, module), name)]
            hint = f" Did you mean {inner[0]}?" if inner else suggestion(name, dir(self))
            raise AttributeError(f"mt has no {name!r}.{hint}")
        if isinstance(found, TFlowMetaOpDef):
            found = TFlowMetaOperator(found)
            if not found.op_def.schema.known:
                return found  # not kept, since the op may yet be registered
        elif isinstance(found, ModuleType):
            found = TFlowMetaAccessor(found)
        elif isinstance(found, type) and found in _CLASSES:
            found = _CLASSES[found]
        elif callable(found):
            found = traced(found)
        self.__dict__[name] = found
        return found

    def _candidates(self, name: str) -> Iterator[Any]:
        for namespace in self._namespaces or [tf.raw_ops, tf]:
            if namespace is tf.raw_ops:
                yield TFlowMetaOpDef.named(name, any_case=False) or _MISSING
            else:
                yield getattr(namespace, name, _MISSING)
        if self._namespaces is None or tf.raw_ops in self._namespaces:
            # Try the name without the underscores between its words. A leading one belongs to the name.
            yield TFlowMetaOpDef.named(name[:1] + name[1:].replace("_", "")) or _MISSING
        if self._namespaces is None:
            yield from (getattr(namespace, name, _MISSING) for namespace in _probability())

    def __dir__(self) -> list[str]:
        names = {name for namespace in self.namespaces for name in dir(namespace) if name[0] != "_"}
        return sorted(names.union(() if self._namespaces else MetaOpDefLibrary.lower_op_name_to_raw))


mt = TFlowMetaAccessor()
