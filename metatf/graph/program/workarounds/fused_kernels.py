"""Grappler fuses a layer with its bias. Each function here names a case in which the fused kernel fails."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from metatf.graph.program.body import Body
from metatf.graph.program.callees import Callees
from metatf.graph.program.tensors import may_have_one_shape
from metatf.graph.program.workarounds.barriers import (
    BodyEdit,
    Operand,
    inlined_function,
    once_inlined,
    stand_ins,
)
from metatf.meta.facts import dims_of, family_of
from metatf.meta.terms import Op, Tensor, behind_identities, identity_of, reachable
from metatf.ops import traits
from metatf.ops.families import SUMS, Convolution, Copy, PerChannel, Repeat, Reshape, Transpose

_LAYERS = Convolution.types | {"MatMul"}
_ADDS = SUMS | {"Sub"}
_BIASES = _ADDS | PerChannel.types
_ELEMENT_MOVES = (Copy.types - {"CheckNumerics"}) | Reshape.types | Repeat.types | Transpose.types
_MAY_BE_REMOVED = _ADDS | _ELEMENT_MOVES | {"Cast", "Mul", "Neg", "RealDiv"}
"""Ops that Grappler may remove from between a layer and a bias, or regroup."""
_REACH = 32
"""How many tensors before a bias are searched for a layer."""


class _Fusion(NamedTuple):
    """A layer's output, and an op that may add a bias to it."""

    layer: Tensor
    user: Op
    position: int
    """The input of `user` that the layer leads to."""

    @property
    def operand(self) -> Tensor:
        return self.user.flat[self.position]

    @property
    def row_rank(self) -> int:
        """The rank of the bias, if it has the shape `[1, ..., 1, n]` and is added; or else 0."""
        return max(itertools.starmap(_rank_of_added_row, once_inlined(self.user, self.position)))

    def has_convolution(self, test: Callable[[Convolution], bool]) -> bool:
        """Whether the layer is a convolution that passes `test`, and its shape reaches the bias."""
        if self.layer.op.type not in Convolution.types or self.user.type == "Sub":
            return False
        return test(family_of(self.layer.op)) and may_have_one_shape(self.layer, self.operand)


def _rank_of_added_row(op: Op, position: int) -> int:
    if op.type not in ("Add", "AddV2") and not (op.type == "Sub" and op.flat[1].op.type == "Neg"):
        return 0
    dims = dims_of(op.flat[1 - position]) or ()
    return len(dims) if set(dims[:-1]) == {1} else 0


def _has_no_fused_kernel(fusion: _Fusion) -> bool:
    """Grappler aborts on an explicitly padded depthwise convolution. Without oneDNN, one in groups raises."""
    return fusion.has_convolution(lambda layer: layer.fails_when_fused)


def _adds_along_the_wrong_axis(fusion: _Fusion) -> bool:
    """A bias of another data format is fused too, and then added along the layer's channels."""
    if fusion.user.type not in PerChannel.types:
        return False
    return fusion.has_convolution(lambda layer: layer.channels_first != family_of(fusion.user).channels_first)


def _adds_a_row_to_a_transposed_product(fusion: _Fusion) -> bool:
    """oneDNN's kernel raises on `transpose(a) @ b + row`, unless the row is a vector."""
    product = fusion.layer.op
    if product.type != "MatMul":
        return False
    return (_is_transposed(product.flat[0]) or product.node_def.attr["transpose_a"]) and fusion.row_rank > 0


def _drops_axes(fusion: _Fusion) -> bool:
    """oneDNN's kernel loses the axes that a bias such as `[1, 1, n]` has beyond those of the layer."""
    return bool(fusion.row_rank) and 0 < len(dims_of(fusion.operand) or ()) < fusion.row_rank


def _may_have_groups(fusion: _Fusion) -> bool:
    """A convolution over an unknown number of channels may turn out to be one in groups."""
    return fusion.has_convolution(
        lambda layer: layer.spatial_rank == 2 and not layer.is_depthwise and layer.is_grouped is None
    )


_ALWAYS_PREVENTED = (_has_no_fused_kernel, _adds_along_the_wrong_axis, _adds_a_row_to_a_transposed_product)
_PREVENTED_IF_NEW = (_drops_axes, _may_have_groups)
"""Where the target had such a fusion before the edit, it goes on running as it did."""


def bad_fusions(edit: BodyEdit) -> Iterator[Operand]:
    """The operands behind which lies a layer that must not be fused with their op."""
    fusions = list(_fusions(edit.new))
    bad = _having(_ALWAYS_PREVENTED, fusions)
    if doubtful := _having(_PREVENTED_IF_NEW, fusions):
        fused = _names_of_fused_biases(edit.old_bodies)
        bad += [each for each in doubtful if each.user.name not in fused]
    return ((each.user, each.position) for each in bad)


def transposes_passed_in(edit: BodyEdit) -> Iterator[Operand]:
    """The transposed arguments of calls whose functions may make `argument @ b + row` of them."""
    for call in edit.new.of_type(traits.CALLS):
        for position in (at for at, tensor in enumerate(call.flat) if _is_transposed(tensor)):
            is_multiplied = any(op.type == "MatMul" and at == 0 for op, at in once_inlined(call, position))
            if is_multiplied and _adds_a_row(call):
                yield call, position


def _is_transposed(tensor: Tensor) -> bool:
    return any(each.op.type == "Transpose" for each in stand_ins(tensor))


def _adds_a_row(call: Op) -> bool:
    """Whether the function of a call adds a row to something, or calls another, which might."""
    function = inlined_function(call)
    ops = function.ops.values() if function else ()
    return any(op.type in traits.CALLS or _rank_of_added_row(op, at) for op in ops for at in (0, 1))


def _names_of_fused_biases(bodies: Sequence[Body]) -> set[str]:
    """The names of the biases that Grappler was sure to fuse so, less any that another bias has too."""
    fusions = _having(_PREVENTED_IF_NEW, [each for body in bodies for each in _fusions(body)])
    fused = {id(each.user) for each in fusions if behind_identities(each.operand).op is each.layer.op}
    biases = [op for body in bodies for op in body.of_type(_BIASES | traits.CALLS)]
    return {op.name for op in biases} - {op.name for op in biases if id(op) not in fused}


def _having(faults: Sequence[Callable[[_Fusion], bool]], fusions: Iterable[_Fusion]) -> list[_Fusion]:
    return [fusion for fusion in fusions if any(fault(fusion) for fault in faults)]


def _fusions(body: Body) -> Iterator[_Fusion]:
    """Each fusion that Grappler might make. It inlines calls, so a call may hold the layer or the bias."""
    types = body.types.union(*map(Callees().types_inside, body.callers))
    users = _ADDS if types.isdisjoint(Convolution.types) else _BIASES
    for user in () if types.isdisjoint(_LAYERS) else body.of_type(users | traits.CALLS):
        for position, operand in enumerate(user.flat):
            behind = itertools.islice(reachable([operand], _removable_towards, identity_of), _REACH)
            yield from (_Fusion(each, user, position) for each in behind if each.op.type in _LAYERS)


def _removable_towards(tensor: Tensor) -> Sequence[Tensor]:
    """The tensors that would take the place of `tensor` if Grappler removed or inlined its op."""
    if not (tensor.dtype and tensor.dtype.is_floating):
        return ()
    return tensor.op.flat if tensor.op.type in _MAY_BE_REMOVED else stand_ins(tensor)[1:]
