"""The `ops` command."""

from __future__ import annotations

import inspect
from typing import Any

import tensorflow as tf

from metatf.cli.terminal import CommandError, Session, Table
from metatf.meta import MetaOpDefLibrary, TFlowMetaOpDef
from metatf.ops.library import suggestion
from metatf.ops.schema import Argument
from metatf.ops.values import decode


def look_up(session: Session, query: str) -> None:
    """The ops whose name holds `query`, shortest first, with the details of one that it names in full."""
    wanted = query.replace("_", "").lower()
    registered = MetaOpDefLibrary.lower_op_name_to_raw
    names = sorted((name for key, name in registered.items() if wanted in key), key=lambda n: (len(n), n))
    if not names:
        hint = suggestion(wanted.removeprefix("reduce"), registered)
        raise CommandError(f"No op has {query!r} in its name.{hint}")
    found = list(map(_described, names))
    parts: list[str | Table] = ["\n".join(op["signature"] for op in found)]
    if wanted in registered:
        op, *others = found
        rows = [("input", each["name"], each["type"], "") for each in op["inputs"]]
        rows += [("output", each["name"], each["type"], "") for each in op["outputs"]]
        rows += [("attr", each["name"], each["type"], ", ".join(each["allowed"])) for each in op["attrs"]]
        parts = [op["signature"], Table(["", "name", "type", "one of"], rows)]
        parts += [f"Also: {', '.join(other['name'] for other in others)}"] * bool(others)
    session.show({"ops": found}, *parts)


def _described(name: str) -> dict[str, Any]:
    schema = TFlowMetaOpDef(name).schema
    parameters = list(MetaOpDefLibrary.get_op_info(name)[0].parameters.values())[:-1]
    written = [
        p.name + ("" if p.default is inspect.Parameter.empty else f"={_text(p.default)}") for p in parameters
    ]
    return {
        "name": name,
        "signature": f"{name}({', '.join(written)})",
        "inputs": list(map(_argument, schema.inputs)),
        "outputs": list(map(_argument, schema.outputs)),
        "attrs": [
            {"name": key, "type": attr.type, "allowed": list(map(_text, decode(attr.allowed_values) or ()))}
            for key, attr in schema.attrs.items()
        ],
        "stateful": schema.stateful,
    }


def _argument(argument: Argument) -> dict[str, str]:
    dtype = argument.dtype.name if argument.dtype else argument.type_attr or argument.type_list_attr
    return {"name": argument.name, "type": f"list({dtype})" if argument.is_list else dtype}


def _text(value: Any) -> str:
    """An attr's value as a pattern spells it."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, tf.TensorShape):
        return "None" if value.rank is None else str(value.as_list())
    if isinstance(value, float):
        return f"{value:.7g}"
    return f'"{value}"' if isinstance(value, str) else str(getattr(value, "name", value))
