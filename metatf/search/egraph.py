"""`EGraph`: the equal forms of a target, for those who want to steer a search or look inside it."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator

from metatf.errors import TargetError
from metatf.graph.program import Body
from metatf.graph.targets import Target, bodies_of, map_bodies
from metatf.meta.convert import as_tensor
from metatf.meta.facts import value_of
from metatf.meta.terms import Tensor, TensorLike, identity_of
from metatf.rewriting.egraph import (
    Classes,
    Judge,
    Node,
    Saturation,
    Stop,
    Writer,
    exits,
    forms,
    replaced,
    rewritable,
)
from metatf.rewriting.law import Rules, directions
from metatf.search.accuracy import Accuracy
from metatf.search.choosing import choose
from metatf.search.costs import CostName, cost_named
from metatf.search.example_shapes import ExampleShapes
from metatf.search.kernels import Kernels
from metatf.search.serialized import check_budget


class EGraph:
    """Many equal forms of a target's main graph at once, in classes of equal tensors.

    An op with an identity (an input, a variable, a draw, a write, a call, a custom gradient) is a leaf.
    Rules do not see into it, and it stays where it is.

    Args:
        target: What `rewrite` takes. Of a `tf.function`, it is the first graph.
    """

    def __init__(self, target: Target) -> None:
        self._target = target
        self._body = body = bodies_of(target)[0]
        is_node = rewritable(body)
        needed = exits(body, filter(is_node, body.ops))
        results = [output for output in body.outputs if isinstance(output, Tensor)]
        self._old = list({identity_of(tensor): tensor for tensor in (*results, *needed)}.values())
        self._classes = Classes(body, is_node, self._old)
        self._judges: list[Judge] = [Kernels(self._classes), Accuracy(self._classes)]

    def __len__(self) -> int:
        """The number of nodes."""
        return self._classes.size

    def __repr__(self) -> str:
        return f"EGraph({len(self):,} nodes in {len(self._classes.members):,} classes)"

    def saturate(self, rules: Rules, *, budget: float = 10.0, max_nodes: int = 10_000) -> Stop:
        """Add the forms that laws, rules and relations give, and say why it stopped.

        Returns:
            `"saturated"` if no rule gives anything new; else the limit that it met, `"budget"` (in seconds)
            or `"max_nodes"`. The last replacement may take it a few nodes past that.
        """
        check_budget(budget)
        if isinstance(max_nodes, bool) or not isinstance(max_nodes, int) or max_nodes < 1:
            raise TargetError(f"max_nodes is a whole number, 1 or more, not {max_nodes!r}.")
        saturation = Saturation(self._classes, list(directions(rules)), self._judges)
        return saturation.run(time.monotonic() + budget, max_nodes)

    def equal(self, a: TensorLike, b: TensorLike) -> bool:
        """Whether two tensors or terms are known to be equal. They need not be in the target."""
        first, second = self._add(a), self._add(b)
        return self._classes.find(first) == self._classes.find(second)

    def forms(self, term: TensorLike, cost: CostName = "flops") -> Iterator[Tensor]:
        """The terms that are known to equal a tensor or term, lazily, the cheapest first.

        Here, a part of a form costs each time that it is used. Where a class holds a cycle, as `x = x * 1`
        makes, there is no last form.
        """
        number, op_cost = self._add(term), cost_named(cost, ExampleShapes())
        return forms(self._classes, number, lambda tensor: op_cost(tensor.op))

    def extract(self, cost: CostName = "flops", *, budget: float = 10.0) -> Target:
        """The target in its cheapest form, in which a shared op counts once. Nothing is run to check it."""
        check_budget(budget)
        classes = self._classes
        choices = choose(classes, cost_named(cost, ExampleShapes()), time.monotonic() + budget)
        terms = Writer(classes).chosen(choices)
        pairs = [(old, terms[classes.find(root)]) for old, root in zip(self._old, classes.roots, strict=True)]
        own = list(map(identity_of, self._body.outputs))

        def edit(body: Body) -> Body:
            return replaced(body, pairs) if list(map(identity_of, body.outputs)) == own else body

        return map_bodies(self._target, edit)

    def to_json(self, cost: CostName = "flops") -> str:
        """The e-graph in the `egraph-serialize` format, which `cheapest` and other tools read."""
        classes, op_cost = self._classes, cost_named(cost, ExampleShapes())
        nodes = {}
        for number in classes.all_members():
            node = classes.nodes[number]
            nodes[str(number)] = {
                "op": _label(node),
                "children": [str(classes.members[classes.find(operand)][0]) for operand in node.operands],
                "eclass": str(classes.find(number)),
                "cost": 0.0 if node.head is None else float(op_cost(node.term.op)),
            }
        types = {
            str(eclass): {"type": getattr(facts.dtype, "name", "") + _shape_text(facts.dims)}
            for eclass, facts in classes.facts.items()
        }
        roots = list(dict.fromkeys(str(classes.find(root)) for root in classes.roots))
        return json.dumps({"nodes": nodes, "root_eclasses": roots, "class_data": types})

    def _add(self, term: TensorLike) -> int:
        tensor = as_tensor(term)
        if not (isinstance(tensor, Tensor) and tensor.ground):
            raise TargetError(f"An e-graph holds tensors, and {tensor!r} has a logic variable in it.")
        return self._classes.add(tensor)


def _shape_text(dims: tuple[int | None, ...] | None) -> str:
    return "" if dims is None else f"[{','.join('?' if size is None else str(size) for size in dims)}]"


def _label(node: Node) -> str:
    op = node.original.op
    if node.head is None:
        return op.name or op.type
    value = value_of(node.term) if op.type == "Const" and not op.node_def.attr.holds_weights() else None
    if value is not None and value.size <= 8:
        return str(value.tolist())
    attr = op.node_def.attr
    flags = [key for key in attr if key[0] != "_" and attr.schema.kinds.get(key) == "bool" and attr[key]]
    details = [attr["equation"]] if op.type == "Einsum" else flags
    output = "" if op.has_one_output else f":{node.term.value_index}"
    return op.type + output + (f" {' '.join(details)}" if details else "")
