"""The hooks that let `unification`, `cons`, `etuples` and `kanren` work on terms and graph tensors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
from cons.core import ConsError, ConsPair, _car, _cdr, car, cdr
from etuples import apply, etuple, etuplize
from etuples.core import ExpressionTuple
from kanren.assoccomm import associative, commutative
from kanren.facts import fact
from multipledispatch import Dispatcher
from unification import Var
from unification.core import _reify, _unify, construction_sentinel

from metatf import _tf
from metatf.meta.convert.conversion import metatize
from metatf.meta.logic.substitution import Substitution, variables_in
from metatf.meta.logic.unifier import unify_terms
from metatf.meta.notation.operator import TFlowMetaOperator
from metatf.meta.terms.attrs import Attrs
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Tensor
from metatf.meta.terms.keys import Identity, identity_of
from metatf.meta.terms.symbol import TFlowMetaOpDef, TFlowMetaSymbol
from metatf.meta.terms.traversal import postorder
from metatf.meta.terms.types import Bindings, Input, TensorTerm
from metatf.meta.terms.variables import is_var
from metatf.ops import synonyms
from metatf.ops.families import Elementwise
from metatf.ops.library import MetaOpDefLibrary
from metatf.ops.values import AttrList

_ASSOCIATIVE = Elementwise.where(is_associative=True)
_TENSORS = (Tensor, _tf.SymbolicTensor)
_NUMBERS = (int, float, complex, np.generic, list)
_TERMS = (TFlowMetaSymbol, tf.Tensor, tf.Operation, tf.TensorShape, tf.Variable)


def _unify_terms(u: object, v: object, s: Bindings) -> Iterator[Bindings | bool]:
    yield unify_terms(u, v, s)


def _unify_with_etuple(
    u: Tensor | ExpressionTuple, v: Tensor | ExpressionTuple, s: Bindings
) -> Iterator[object]:
    expression, tensor = (u, v) if isinstance(u, ExpressionTuple) else (v, u)
    if _is_compound(metatize(tensor)):
        yield _unify(expression, etuple(car(tensor), *cdr(tensor)), s)
    else:
        yield False


def _reify_term(term: TFlowMetaSymbol | Attrs, s: Bindings) -> Generator[object, object, None]:
    found: dict[Var, object] = {}
    for variable in variables_in(term):
        value = yield _reify(variable, s)
        # A state with constraints gives a copy of a variable that is not bound.
        is_unbound = is_var(value) and value.token == variable.token
        if not is_unbound and not _is_unfinished(value):
            found[variable] = value
    yield construction_sentinel
    yield Substitution(lambda variable: found.get(variable, variable))(term) if found else term


def _is_unfinished(value: object) -> bool:
    """Whether miniKanren is still building `value` up from its operator and arguments."""
    return issubclass(type(value), ConsPair) or (isinstance(value, ExpressionTuple) and is_var(value[0]))


def _is_compound(tensor: Tensor) -> bool:
    return tensor.__length_hint__() is not NotImplemented


def _compound(value: Tensor | tf.Tensor) -> Tensor:
    tensor = metatize(value)
    if not _is_compound(tensor):
        raise ConsError(f"{tensor} has no inputs")
    return tensor


@rare_collections()
def _etuplize(value: Tensor | tf.Tensor, shallow: bool = False, **_: object) -> ExpressionTuple | Input:
    root = metatize(value)
    done: dict[Identity, ExpressionTuple] = {}

    def expression(tensor: Input) -> ExpressionTuple | Input:
        if type(tensor) is tuple:
            return tuple(map(expression, tensor))
        if type(tensor) is not Tensor or not _is_compound(tensor):
            return tensor
        key = identity_of(tensor)
        if key not in done:
            inputs = tensor.op.inputs if shallow else map(expression, tensor.op.inputs)
            done[key] = etuple(tensor.base_operator, *inputs, evaled_obj=tensor)
        return done[key]

    for op in () if shallow else postorder([root]):
        expression(op.flat)
    return expression(root)


def _apply(operator: TFlowMetaOperator, operands: Sequence[TensorTerm]) -> Tensor:
    # kanren's associative goals regroup a binary op's operands in any number.
    if len(operands) > 2 and getattr(operator.op_def, "name", None) in _ASSOCIATIVE:
        return functools.reduce(operator, operands)
    return operator(*operands)


def _register(dispatcher: Dispatcher, function: Callable[..., object], *choices: Sequence[type]) -> None:
    for signature in itertools.product(*choices):
        dispatcher.add(signature, function)


@functools.cache
def register() -> None:
    """Add the hooks, once."""
    for left, right in [
        (_TERMS, _TERMS),
        ((Var,), (*_TERMS, np.ndarray, Attrs)),
        ((*_TENSORS, np.ndarray), _NUMBERS),
        (_TENSORS, (np.ndarray,)),
        ((np.ndarray,), (np.ndarray,)),
        ((Attrs,), (Attrs, Mapping)),
        ((AttrList,), (list,)),
    ]:
        _register(_unify, _unify_terms, left, right, [Mapping])
        _register(_unify, _unify_terms, right, left, [Mapping])
    _register(_unify, _unify_with_etuple, [ExpressionTuple], _TENSORS, [Mapping])
    _register(_unify, _unify_with_etuple, _TENSORS, [ExpressionTuple], [Mapping])
    _register(_reify, _reify_term, [TFlowMetaSymbol, Attrs], [Mapping])
    _register(_car, lambda tensor: _compound(tensor).base_operator, _TENSORS)
    _register(_cdr, lambda tensor: etuple(*_compound(tensor).base_arguments), _TENSORS)
    _register(etuplize, _etuplize, _TENSORS)
    _register(apply, _apply, [TFlowMetaOperator], [Sequence, ExpressionTuple])

    # An operator without a `node_def` unifies with every node of its type, so one fact per type is enough.
    for name in MetaOpDefLibrary.lower_op_name_to_raw.values():
        proto = _tf.registered_op_def(name)
        if len(proto.input_arg) == 2 and (proto.is_commutative or name in synonyms.ALSO_COMMUTATIVE):
            fact(commutative, TFlowMetaOperator(TFlowMetaOpDef(name)))
        if name in _ASSOCIATIVE:
            fact(associative, TFlowMetaOperator(TFlowMetaOpDef(name)))
