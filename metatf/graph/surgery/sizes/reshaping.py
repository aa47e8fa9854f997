"""`set_shapes`: other sizes for a model's inputs, followed through its calls, branches and loops."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from metatf.errors import TargetError
from metatf.graph.program.body import Body, Editor, map_ops, placeholder, tidied
from metatf.graph.program.calls import CALLERS, arguments_of, functions_of, with_types
from metatf.graph.program.dataflow import downstream
from metatf.graph.program.inlining import Inliner, any_call
from metatf.graph.program.library import FunctionLibrary
from metatf.graph.program.places import Location, Place, SomePlace, described_in, locate_all
from metatf.graph.program.program import Program
from metatf.graph.program.size_history import SizeHistory
from metatf.graph.surgery.sizes.size_changes import Resized
from metatf.graph.surgery.sizes.traced_sizes import SizeCheck
from metatf.graph.targets.kinds import SomeTarget, adapter_for
from metatf.meta import mt
from metatf.meta.convert.writing import Names
from metatf.meta.facts import Dims, Rejected, dims_of, shapes_of, value_of
from metatf.meta.terms import loops
from metatf.meta.terms.attrs import SHAPE_HINT
from metatf.meta.terms.collector import rare_collections
from metatf.meta.terms.core import Op, Tensor, make_op, op_of
from metatf.meta.terms.rebuilding import rebuilt, retyped, with_inputs
from metatf.meta.terms.traversal import postorder
from metatf.ops import traits
from metatf.ops.sizes import static_dims
from metatf.ops.values import AttrList

Shape: TypeAlias = Sequence[int | None] | tf.TensorShape | None

_PADDINGS = "_paddings"
"""The attr that holds the old `Pad`'s amounts, on the `EnsureShape` that the rule `fold_pad` adds."""


@rare_collections()
def set_shapes(target: SomeTarget, shapes: Mapping[SomePlace, Shape]) -> SomeTarget:
    """A copy of `target` whose inputs have these shapes. `None` or -1 leaves a size open.

    Signatures and functions follow. A key sets that input of every signature.

    Raises:
        TargetError: naming the op that the shapes do not fit. A model that was traced for a fixed size may
            hold it in its constants, so that size is changed or opened only where the graph shows it safe.
    """
    wanted = [(place, _dims(place, shape)) for place, shape in shapes.items()]
    return adapter_for(target).remade(lambda program: _reshaped(program, wanted))


def _dims(place: Place, shape: Shape) -> Dims:
    if shape is None or (isinstance(shape, tf.TensorShape) and shape.rank is None):
        return None
    try:
        sizes = [None if size is None or size == -1 else operator.index(size) for size in shape]
        return tuple(tf.TensorShape(sizes).as_list())
    except (TypeError, ValueError) as error:
        raise TargetError(
            f"The shape for {place!r} is {shape!r}, not a list of sizes such as [1, None]."
        ) from error


def _reshaped(program: Program, shapes: Sequence[tuple[Place, Dims]]) -> Program:
    inputs: dict[str, Dims] = {}
    located = [(each, dims) for place, dims in shapes for each in _inputs_at(program, place)]
    for location, dims in located:
        if location.body.function is None and location.op.type in traits.INPUTS:
            inputs[location.op.name] = dims
            continue
        for signature_key, key in _keys_that_feed(program, location):
            program = _with_a_placeholder(program, signature_key, key)
            inputs[program.main.tensor(program.signatures[signature_key].inputs[key]).op.name] = dims
    inputs = {name: dims for name, dims in inputs.items() if dims != dims_of(program.main.tensor(name))}
    if not inputs:
        return program
    old = {name: dims_of(program.main.tensor(name)) for name in inputs}
    narrows = all(tf.TensorShape(inputs[name]).is_subtype_of(tf.TensorShape(old[name])) for name in inputs)
    if not narrows:
        if any((old[name] or ())[1:] != (inputs[name] or ())[1:] for name in inputs):
            program = program.map(lambda body: tidied(body, map_ops(body, _unfolded)), only_called=True)
        _check_is_safe(program, {name: _open_where(old[name], inputs[name]) for name in inputs})
    propagator = _ShapePropagator(program.library, narrows)
    main = propagator.propagated(program.main, inputs)
    histories = {name: SizeHistory.of(main.by_name[name]) for name in inputs}
    for name, history in histories.items():
        if history.is_read and not (narrows or propagator.reads_a_size):
            reason = "the model computed with its size, and that has since been folded away"
            raise _unsafe(main.by_name[name], main, reason)
        sizes = old[name] or [None] * len(inputs[name] or ())
        were_open = {axis for axis, size in enumerate(sizes) if size is None}
        fixed = {axis for axis, size in enumerate(inputs[name] or ()) if size is not None}
        histories[name] = dataclasses.replace(
            history,
            open_axes=sorted(fixed & {*were_open, *history.open_axes}),
            is_read=history.is_read or propagator.reads_a_size,
        )
    return program.with_main(map_ops(main, lambda op: histories[op.name].on(op) if op.name in inputs else op))


def _unfolded(op: Op) -> Op:
    """`op`, with its `Pad` again if `fold_pad` gave it a `SAME` padding that suits one size of image only."""
    pin, attr = op.flat[0].op if op.flat else op, op.node_def.attr
    if pin.type != "EnsureShape" or not pin.node_def.attr.has(_PADDINGS) or attr.get("padding") != "SAME":
        return op
    padded = mt.pad(pin.flat[0], np.array(pin.node_def.attr[_PADDINGS], np.int32).reshape(-1, 2))
    node = op.node_def.replace(attr=attr.updated({"padding": "VALID"}))
    return make_op(op.op_def, node, (padded, *op.flat[1:]), op.control_inputs + pin.control_inputs)


def _check_is_safe(program: Program, inputs: Mapping[str, Dims]) -> None:
    """Try the shapes on a copy whose calls are inlined, so that each op sees the constants that reach it."""
    main = program.main
    signatures = [
        each
        for each in program.signatures.values()
        if any(main.tensor(name).op.name in inputs for name in each.inputs.values())
    ]
    if signatures:
        results = tuple(program.outputs_of(*signatures))
        main = dataclasses.replace(main, results=results, kept=())
    main = Inliner(program.library, any_call).inlined(main)
    old = {name: main.tensor(name) for name in inputs}
    # Inference accepts any open size, so also try a concrete one: twice the old size.
    doubled = {name: _doubled_where_opened(dims_of(old[name]), inputs[name]) for name in inputs}
    for shapes in [inputs] if doubled == inputs else [doubled, inputs]:
        new = {name: placeholder(old[name].dtype, shapes[name], None).output(0) for name in inputs}
        check = SizeCheck(Resized(old[name], new[name]) for name in inputs)
        try:
            _ShapePropagator(program.library, narrows=False, check=check).propagated(main, shapes)
        except TargetError as error:
            if shapes is inputs:
                raise
            raise TargetError(f"{error} (A size to be opened is tried at twice its value.)") from error
    outputs = [each for each in main.results if isinstance(each, Tensor)]
    if not program.signatures:  # a bare graph may have stray constants that nobody fetches
        ends = dataclasses.replace(program, main=main).signature().outputs.values()
        outputs = [tensor for tensor in map(main.tensor, ends) if check.is_shown_by(tensor)]
    varying = downstream(main.ops, [op for op in main.ops if not op.op_def.schema.pure])
    for tensor in outputs:
        if id(tensor.op) not in varying and tensor.dtype != tf.string:
            raise _unsafe(tensor.op, main, "that output is a constant, which may come from the old size")


def _open_where(old: Dims, new: Dims) -> Dims:
    """`new`, with the sizes left open that are open in `old`. Fixing an open size needs no check."""
    if old is None or new is None or len(old) != len(new):
        return None if old is None else new
    return tuple(None if was is None else size for was, size in zip(old, new, strict=True))


def _inputs_at(program: Program, place: Place) -> list[Location]:
    try:
        return locate_all(program, place, side="inputs")
    except TargetError as error:
        keys = sorted({key for signature in program.signatures.values() for key in signature.inputs})
        if not keys:
            raise
        raise TargetError(f"{error} The model's inputs are {', '.join(map(repr, keys))}.") from error


def _keys_that_feed(program: Program, location: Location) -> list[tuple[str, str]]:
    """Each signature that takes the tensor at `location`, and its key for that."""
    inputs = [
        (each, *item) for each, signature in program.signatures.items() for item in signature.inputs.items()
    ]
    found = [
        (each, key) for each, key, name in inputs if program.main.tensor(name).name == location.tensor.name
    ]
    if not found or location.body.function is not None:
        known = ", ".join(dict.fromkeys(repr(key) for _, key, _ in inputs)) or "its placeholders"
        raise TargetError(f"{str(location)!r} is not a placeholder of the model. Its inputs are {known}.")
    return found


def _with_a_placeholder(program: Program, signature_key: str, key: str) -> Program:
    """Give a signature a copy of its ops behind a placeholder, where it fed a tensor that others compute."""
    main, signature = program.main, program.signatures[signature_key]
    outputs = program.outputs_of(signature)
    fed = main.tensor(signature.inputs[key])
    if fed.op.type in traits.INPUTS:
        return program
    if any(op.type in traits.ENTERS for op in postorder(outputs)):  # names tie a version 1 loop together
        raise TargetError(f"The input {key!r} is not a placeholder. `extract` its signature first.")
    argument = placeholder(fed.dtype, dims_of(fed), Names(main.by_name).claim(fed.op.name))
    values = [*map(main.tensor, signature.inputs.values()), *outputs]
    copies = rebuilt(values, [(fed, argument.output(0))])
    main = tidied(main, dataclasses.replace(main.keeping(copies), inputs=(*main.inputs, argument)))
    names = (str(copy.name) for copy in main.kept[-len(copies) :])
    signature = dataclasses.replace(
        signature,
        inputs={each: next(names) for each in signature.inputs},
        outputs={each: next(names) for each in signature.outputs},
    )
    return dataclasses.replace(
        program, main=main, signatures={**program.signatures, signature_key: signature}
    )


def _doubled_where_opened(old: Dims, new: Dims) -> Dims:
    if old is None or new is None or len(old) != len(new):
        return new
    return tuple(
        2 * was if size is None and was is not None else size for was, size in zip(old, new, strict=True)
    )


@dataclasses.dataclass
class _ShapePropagator:
    """Infers shapes again from new ones of some inputs, through calls, branches and loops."""

    library: FunctionLibrary
    narrows: bool
    """Whether the new shapes only say more, so that all that was known of the old ones still holds."""
    check: SizeCheck | None = None
    reads_a_size: bool = False
    """Whether the graph makes a float of a size that has changed."""
    entered: list[str] = dataclasses.field(default_factory=list)

    def propagated(self, body: Body, inputs: Mapping[str, Dims]) -> Body:
        """`body` with other shapes for some inputs, and all that depends on them inferred again."""
        editor, changed = Editor(), set()
        for op in body.ops:
            if op.name in inputs:
                attr = op.node_def.attr.updated({"shape": tf.TensorShape(inputs[op.name]), SHAPE_HINT: None})
                new = make_op(op.op_def, op.node_def.replace(attr=attr), tuple(map(editor.tensor, op.flat)))
            elif any(id(tensor.op) in changed for tensor in op.flat):
                flat, controls = tuple(map(editor.tensor, op.flat)), tuple(map(editor.op, op.control_inputs))
                is_changed = [id(tensor.op) in changed for tensor in op.flat]
                new = with_inputs(op, flat, controls)
                new = self._caller(op, new, is_changed) if op.type in CALLERS else self._plain(op, new, body)
            else:
                editor.rebuild(op)
                continue
            editor.ops[id(op)] = new
            changed.add(id(op))
        if self.check is not None:
            ops = loops.without_markers(body.ops)
            for op, reason in self.check.problems([(op, editor.op(op)) for op in ops]):
                raise _unsafe(op, body, reason)
            for function in self.library.reached_from([op for op in ops if id(op) not in changed]):
                same = loops.without_markers(function.ops)
                for op, reason in self.check.problems(zip(same, same, strict=True)):
                    raise _unsafe(op, function, reason)
        return editor.finish(body)

    def _plain(self, old: Op, op: Op, body: Body) -> Op:
        """`op`, which is `old` over new inputs and is no caller, with its shapes inferred again."""
        if op.op_def.schema.may_call and not self.narrows:
            raise _misfit(op, body, "metatf cannot follow sizes into its functions")
        new = retyped(op, op.flat, op.control_inputs)
        inferred = shapes_of(new)
        if isinstance(inferred, Rejected):
            raise (_misfit if self.narrows else _unsafe)(op, body, inferred.reason.rstrip("."))
        if op.type == "Cast" and new.outputs[0].dtype.is_floating:
            before, after = (value_of(each.flat[0]) for each in (old, new))
            self.reads_a_size |= not np.array_equal(np.asarray(before), np.asarray(after))
        if not self.narrows:
            return new
        try:
            merged = list(map(self._known, old.outputs, map(dims_of, new.outputs)))
        except ValueError as error:
            raise _misfit(op, body, f"it was traced to give {old.outputs[0].shape}") from error
        if merged == list(map(dims_of, new.outputs)):
            return new
        attr = new.node_def.attr.updated({SHAPE_HINT: AttrList(map(tf.TensorShape, merged))})
        return make_op(new.op_def, new.node_def.replace(attr=attr), new.flat, new.control_inputs)

    def _known(self, old: Tensor, dims: Dims) -> Dims:
        """`dims`, with what was known of the tensor before, if that still holds."""
        return static_dims(tf.TensorShape(dims).merge_with(dims_of(old))) if self.narrows else dims

    def _caller(self, old: Op, op: Op, is_changed: Sequence[bool]) -> Op:
        """`op`, a call, conditional or loop, with copies of its functions for the inputs that changed."""
        names, caller = functions_of(op), CALLERS[op.type]
        bodies = self.library.bodies_of(op)
        if bodies is None or not bodies.keys().isdisjoint(self.entered):
            return self._plain(old, op, Body())
        self.entered += names
        if self.check is not None:
            self.check.note_lists(op)
        arguments = {
            at: dims_of(t) for at, t in enumerate(arguments_of(op)) if is_changed[caller.first_argument + at]
        }
        try:
            if caller.is_loop:
                arguments = self._invariants(bodies[names[1]], old, op, arguments)
            new = {name: self._function(body, arguments) for name, body in bodies.items()}
        finally:
            del self.entered[-len(names) :]
        shapes = []
        for position, tensor in enumerate(old.outputs):
            if caller.is_loop:
                dims = arguments.get(position, dims_of(tensor))
            else:
                dims = _common([dims_of(body.results[position]) for body in new.values()])
            shapes.append((tensor.dtype, self._known(tensor, dims)))
        return with_types(self.library.calling(op, new), shapes)

    def _function(self, body: Body, arguments: Mapping[int, Dims]) -> Body:
        shapes = {}
        for position, dims in arguments.items():
            parameter = body.inputs[position].output(0)
            try:
                shapes[parameter.op.name] = self._known(parameter, dims)
            except ValueError as error:
                reason = f"it was traced for {parameter.shape}, not {dims}"
                raise _misfit(parameter.op, body, reason) from error
        return self.propagated(body, shapes)

    def _invariants(self, body: Body, old: Op, op: Op, arguments: Mapping[int, Dims]) -> dict[int, Dims]:
        """The shapes that hold in every iteration, for each loop variable that depends on the new shapes."""
        assumed = dict(arguments)
        while True:
            propagated = self._function(body, assumed)
            after = dict(assumed)
            for position, (before, result) in enumerate(zip(body.results, propagated.results, strict=True)):
                if position in assumed or op_of(result) is not op_of(before):
                    start = assumed.get(position, dims_of(op.flat[position]))
                    after[position] = self._known(old.outputs[position], _common([start, dims_of(result)]))
            if after == assumed:
                return assumed
            assumed = after


def _misfit(op: Op, body: Body, reason: str) -> TargetError:
    return TargetError(f"The shapes do not fit {described_in(op, body)}: {reason.rstrip('.')}.")


def _unsafe(op: Op, body: Body, reason: str) -> TargetError:
    advice = "If its weights fit other sizes, export the model with that size open, as `None`"
    return _misfit(op, body, f"{reason}. {advice}, and fix each size from that one.")


def _common(shapes: Sequence[Dims]) -> Dims:
    """The most that holds of all the `shapes`."""
    widened = tf.TensorShape.most_specific_compatible_shape
    return static_dims(functools.reduce(widened, map(tf.TensorShape, shapes)))
