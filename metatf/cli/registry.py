"""The work of the `ops` command."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpDef

from metatf._tables import Table
from metatf.cli.terminal import CommandError, Terminal
from metatf.meta import MetaOpDefLibrary, TFlowMetaOpDef
from metatf.ops import Argument, Attr, decode, suggestion


def look_up(terminal: Terminal, query: str) -> None:
    """List the ops whose name holds `query`, shortest first, with the details of an exact match."""
    wanted = query.replace("_", "").lower()
    registered = MetaOpDefLibrary.lower_op_name_to_raw
    names = sorted((name for key, name in registered.items() if wanted in key), key=lambda n: (len(n), n))
    if not names:
        hint = suggestion(wanted.removeprefix("reduce"), registered)
        raise CommandError(f"No op has {query!r} in its name.{hint}")
    ops = list(map(_described, names))
    if wanted in registered:
        rows = [
            (role, field["name"], field["type"], ", ".join(field.get("allowed", ())))
            for role in ("input", "output", "attr")
            for field in ops[0][f"{role}s"]
        ]
        others = f"Also: {', '.join(names[1:])}" if names[1:] else ""
        terminal.finish(
            {"ops": ops}, ops[0]["signature"], Table(["", "name", "type", "one of"], rows), others
        )
    else:
        terminal.finish({"ops": ops}, "\n".join(op["signature"] for op in ops))


def _described(name: str) -> dict[str, Any]:
    schema = TFlowMetaOpDef(name).schema
    *parameters, _name = MetaOpDefLibrary.get_op_info(name)[0].parameters.values()
    written = [p.name if p.default is p.empty else f"{p.name}={_text(p.default)}" for p in parameters]
    return {
        "name": name,
        "signature": f"{name}({', '.join(written)})",
        "inputs": [{"name": argument.name, "type": _type(argument)} for argument in schema.inputs],
        "outputs": [{"name": argument.name, "type": _type(argument)} for argument in schema.outputs],
        "attrs": [
            {"name": k, "type": attr.type, "allowed": _allowed(attr)} for k, attr in schema.attrs.items()
        ],
        "stateful": schema.stateful,
    }


def _allowed(attr: OpDef.AttrDef) -> list[str]:
    values = decode(attr.allowed_values)
    return list(map(_text, values)) if isinstance(values, tuple) else []


def _type(argument: Argument) -> str:
    dtype = argument.dtype.name if argument.dtype else argument.type_attr or argument.type_list_attr
    return f"list({dtype})" if argument.is_list else dtype


def _text(value: Attr) -> str:
    """An attr's value as a pattern spells it."""
    if isinstance(value, tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, tf.TensorShape):
        return "None" if value.rank is None else str(value.as_list())
    if isinstance(value, float):
        return f"{value:.7g}"
    return f'"{value}"' if isinstance(value, str) else str(getattr(value, "name", value))
