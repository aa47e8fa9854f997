"""Finds the gradient ops that a body holds, as a training step does, and the ops that they were derived from.

Nothing marks them but the names that TensorFlow gives, a few types, and the stack trace of a live op. So an
op counts as one whenever that is in doubt.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Sequence

import tensorflow as tf

from metatf.graph.program.body import Body
from metatf.graph.program.custom_gradients import is_made_in, wrappers_in
from metatf.graph.program.dataflow import Consumers, consumers_in, downstream
from metatf.meta.convert.functions import definitions
from metatf.meta.facts import dims_of
from metatf.meta.terms import Op, Tensor, is_same, postorder
from metatf.ops import traits
from metatf.ops.families import SUMS, UNARY, Elementwise, Family

BACKWARD = "__backward_"
"""A part of the name of each function that differentiates a call."""

_TAPE_SCOPE = re.compile(r"(?:^|/)gradient_tape/")
_IN_A_GRADIENT = re.compile(r"(?:^|/)(?:gradient_tape|gradients(?:_\d+)?/.*_grad(?:_\d+)?)/")
_ZEROS = re.compile(r"(?:.*/)?zeros(?:_like)?(?:_\d+)?")
_ONES = re.compile(r"(?:.*/)?ones(?:_like)?(?:_\d+)?")
_DEFAULT_SCOPE = re.compile(r"((?:.*/)?gradients(?:_\d+)?/).*_grad(?:_\d+)?/")
_SCOPE_OF_A_SEED = re.compile(r"(.*/)grad_ys_\d")
_SCOPE_OF_AN_OP = re.compile(r"(.*)_grad(?:_\d+)?/")
"""`tf.gradients` puts the gradient of the op `a/b` in `<its own scope>/a/b_grad/`."""
_SECOND_DERIVATIVE = re.compile(
    r"(?:_grad(?:_\d+)?|gradient_tape)/(?:.*/)?(?:[^/]*_grad(?:_\d+)?|gradient_tape)/"
)

ACTIVATION_GRADIENTS = frozenset(f"{name}Grad" for name in UNARY) & set(dir(tf.raw_ops))
"""Ops that are the whole gradient of a function of one tensor, such as `ReluGrad`."""

_ONLY_IN_GRADIENTS = ACTIVATION_GRADIENTS.union(
    ["BiasAddGrad", "BroadcastGradientArgs", "SymbolicGradient"],
    [name for name in dir(tf.raw_ops) if "BackpropFilter" in name],
)
_LEAVE_NO_SCOPE = SUMS | Elementwise.where(rounds=True) | {"StopGradient", "Sub"}
"""Ops whose gradient is the one that they are given, or none. No name shows that they were differentiated."""
_MAY_LEAVE_NO_SCOPE = _LEAVE_NO_SCOPE | {"Cast", "EnsureShape", "Identity", "IdentityN", "Mul", "Snapshot"}
"""Those ops, the copies, and `Mul`, whose gradient may simplify to a tensor that exists."""
_AXES = {"axis", "concat_dim", "reduction_indices", "split_dim"}
"""The inputs whose values TensorFlow writes into a gradient's own constants."""
_FORMULAS = Family.where(allocates=True, reads_only_shapes=False) - {"Fill"}


class GradientOps:
    """The gradient ops of one body."""

    def __init__(self, body: Body) -> None:
        self._body = body
        self._named: list[Op] = []
        """The forward ops that the scopes of gradient ops are named after."""
        self._names_all = True
        """Whether every gradient op is in such a scope. A tape's are not."""
        hinted = [op for op in body.ops if "grad" in (name := op.name or "") or "ones" in name]
        taped = [op for op in hinted if _TAPE_SCOPE.search(op.name)]
        ones = [op for op in hinted if _ONES.fullmatch(op.name)]
        scopes = self._scopes_of_tf_gradients([op.name for op in hinted if not _TAPE_SCOPE.search(op.name)])
        self.ops = {id(op): op for op in body.ops if (op.name or "").startswith(scopes)} if scopes else {}
        seeds, wrappers = _seeds_without_a_scope(body) if ones else [], wrappers_in(body)
        self._may_lack_a_scope = bool(seeds or wrappers)
        """A tape gives no scope to the ops of a custom gradient, or to any under version 1 control flow."""
        # Stack traces are slow to read. Where a tape gives its ops a scope, only its seeds need them.
        is_scoped = tf.compat.v1.control_flow_v2_enabled() and not wrappers
        traced = [op for op in (ones if is_scoped else body.ops) if is_made_in(op, "imperative_grad.py")]
        unscoped = [*seeds, *traced, *_left_by_a_tape(body, wrappers)]
        backward = [op for op in body.callers if any(BACKWARD in name for name in op.node_def.callees())]
        known = len(self.ops)
        self.ops |= {id(op): op for op in (*unscoped, *taped, *backward, *body.of_type(_ONLY_IN_GRADIENTS))}
        for op in body.of_type(["AddN"]) if self.ops else ():
            if all(id(tensor.op) in self.ops for tensor in op.flat):
                self.ops[id(op)] = op
        self._names_all &= len(self.ops) == known and not unscoped
        self._callers = {
            id(op): op for op in body.callers if id(op) not in self.ops and _differentiates_body(op)
        }
        """The calls, branches and loops that have further gradient ops of this body in their functions."""

    def _scopes_of_tf_gradients(self, names: Sequence[str]) -> tuple[str, ...]:
        """The scopes that `tf.gradients` made, among `names`. It notes the ops that they are named after."""
        matches = (pattern.match(name) for pattern in (_DEFAULT_SCOPE, _SCOPE_OF_A_SEED) for name in names)
        scopes = {found[1] for found in matches if found}
        for path in {found[1] for found in map(_SCOPE_OF_AN_OP.match, names) if found}:
            parts, known, by_name = path.split("/"), len(self._named), self._body.by_name
            # The path is `<import prefix>/<scope>/<op name>`. Find a middle part whose removal names an op.
            for start, end in itertools.combinations(range(len(parts)), 2):
                if (name := "/".join(parts[:start] + parts[end:])) in by_name:
                    self._named.append(by_name[name])
                    scopes.add("/".join(parts[:end]) + "/")
                    break
            # Nested gradient scopes come from an inlined function, whose ops have other names now.
            is_unknown = len(self._named) == known or _SCOPE_OF_AN_OP.match(path)
            if is_unknown and _DEFAULT_SCOPE.match(f"{path}_grad/"):
                self._names_all = False
        return tuple(scopes)

    @functools.cached_property
    def differentiated(self) -> set[int]:
        """The other ops whose formula the gradient ops may rest on, by identity."""
        if not (self.ops or self._callers):
            return set()
        found = self._differentiated_formulas()
        axes = (axis.op for op in self._body.ops if id(op) in found for axis in _axes_of(op))
        return found.union(map(id, axes))

    def _differentiated_formulas(self) -> set[int]:
        gradients = self.ops | self._callers
        # A caller with gradient ops inside, such as a training loop, counts only if there are some outside.
        ops = [op for op in self._body.ops if id(op) not in (self.ops or gradients)]
        ops = list(filter(_may_pass_a_gradient, ops))
        body, upstream = self._body, postorder([*self._named, *gradients.values()])
        if self._named and self._names_all and not self._callers:
            before = downstream(body.ops, upstream, lambda op: op.type in _MAY_LEAVE_NO_SCOPE)
            # A rule that split a named op into several has put them in the scope of its name.
            scopes = {op.name for op in self._named}
            parts = [op for op in ops if (op.name or "").rpartition("/")[0] in scopes]
            after = downstream(body.ops, [*self._named, *parts, *body.of_type(traits.VARIABLES)])
            found = [op for op in ops if id(op) in after or op.type in _LEAVE_NO_SCOPE]
            return before.intersection(map(id, found))
        # An op that only uses a gradient, as an optimizer does, may change, unless it may be an unscoped one.
        users = set() if self._may_lack_a_scope else downstream(body.ops, gradients.values())
        free = users.difference(map(id, upstream))
        return set(map(id, ops)) - free

    def gradients_of(self, activation: Op) -> list[Op]:
        """The ops that are the whole gradient of an op such as `Relu`; none if that is in any doubt."""
        kind = f"{activation.type}Grad"
        if kind not in ACTIVATION_GRADIENTS or self._callers or self._has_derived_gradients:
            return []
        (given,), (result,) = activation.flat, activation.outputs
        readers = [op for op in self._readers(result) if op.type == kind and is_same(read_by(op)[1], result)]
        if not readers and sum(op.type == activation.type for op in self._readers(given)) == 1:
            readers = [
                op for op in self._readers(given) if op.type == kind and is_same(read_by(op)[1], given)
            ]
            # If the operand is the result of such an activation too, these may be that one's gradients.
            readers = [] if given.op.type == activation.type else readers
        # Accept several only if their scopes show gradients of several losses, not a second derivative.
        scope = re.compile(rf".*/{re.escape(str(activation.name).rpartition('/')[2])}_grad/[^/]+")
        return readers if len(readers) == 1 or all(scope.fullmatch(str(op.name)) for op in readers) else []

    @functools.cached_property
    def _has_derived_gradients(self) -> bool:
        """Whether some gradient ops were made from others: for a second derivative, or a Jacobian's rows."""
        names = [op.name or "" for op in self.ops.values()]
        return any("/pfor/" in name or _SECOND_DERIVATIVE.search(name) for name in names)

    def _readers(self, tensor: Tensor) -> list[Op]:
        return [op for op in self._consumers(tensor.op) if any(is_same(each, tensor) for each in op.flat)]

    @functools.cached_property
    def _consumers(self) -> Consumers:
        return consumers_in(self._body.ops)


def read_by(gradient: Op) -> tuple[Tensor, Tensor]:
    """The gradient that one of the `ACTIVATION_GRADIENTS` is given, and the forward tensor that it reads."""
    first, second = gradient.flat
    return (first, second) if gradient.op_def.schema.inputs[0].name == "gradients" else (second, first)


def _left_by_a_tape(body: Body, wrappers: Sequence[Op]) -> list[Op]:
    """The unused zeros that a tape leaves for the arguments of a custom gradient, whose ops get no scope."""
    unused = [op for op in body.kept if wrappers and isinstance(op, Op) and _ZEROS.fullmatch(op.name or "")]
    arguments = {(tensor.dtype, dims_of(tensor)) for op in wrappers if unused for tensor in op.flat[1:]}
    return [op for op in unused if any((each.dtype, dims_of(each)) in arguments for each in op.outputs)]


def _seeds_without_a_scope(body: Body) -> list[Op]:
    """The tensors of ones that a tape starts from, known by a control edge or by the gradient of a sum."""
    ops = [op for op in body.ops if op.control_inputs or op.type == "Tile"]
    ops = [op for op in ops if not _IN_A_GRADIENT.search(op.name or "")]
    found = [control for op in ops for control in op.control_inputs if control.op_def.schema.pure]
    reshapes = [op.flat[0].op for op in ops if op.type == "Tile" and op.flat[0].op.type == "Reshape"]
    found += [op.flat[0].op for op in reshapes if dims_of(op.flat[0]) == ()]
    return [op for op in found if _ONES.fullmatch(op.name or "")]


def _differentiates_body(op: Op) -> bool:
    """Whether the functions of `op` may have the gradient ops for values that are computed outside them.

    That holds for Jacobians, Hessians and forward mode. A call of a whole training step has its own values.
    """
    names = op.node_def.callees()
    if any("__jvp_" in name for name in names):  # forward mode calls one such function for each op
        return True
    functions = definitions(op.node_def.library or {}, names)
    nodes = [node for function in functions.values() for node in function.node_def]
    gradients = [node for node in nodes if "gradient" in node.name and _IN_A_GRADIENT.search(node.name)]
    if not gradients:
        return False
    if op.type not in traits.CALLS or any("/pfor/" in node.name for node in functions[names[0]].node_def):
        return True
    read = {name.partition(":")[0] for node in gradients for name in node.input}
    read -= {node.name for node in gradients}
    return not any(node.op in _FORMULAS and node.name in read for node in nodes)


def _axes_of(op: Op) -> list[Tensor]:
    inputs = zip(op.op_def.schema.inputs, op.inputs, strict=False)
    return [tensor for argument, tensor in inputs if argument.name in _AXES and isinstance(tensor, Tensor)]


def _may_pass_a_gradient(op: Op) -> bool:
    def carries(dtype: tf.DType | None) -> bool:
        return dtype is None or dtype.is_floating or dtype.is_complex or dtype in (tf.resource, tf.variant)

    return any(carries(tensor.dtype) for tensor in op.flat) and any(map(carries, op.dtypes or ()))
