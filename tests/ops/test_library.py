import inspect

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.op_def_pb2 import OpDef

from metatf import MetaOpDefLibrary, TermError, TFlowMetaOpDef, TFlowMetaOperator, TFlowMetaTensor, mt, var
from tests.support import placeholder, run

RAW_OPS = [name for name in dir(tf.raw_ops) if not name.startswith("_")]


def test_every_raw_op_has_an_operator_a_signature_and_output_types():
    assert len(RAW_OPS) > 1400
    for name in RAW_OPS:
        operator = getattr(mt, name)
        assert operator == getattr(mt, name.lower()) == TFlowMetaOperator(name)
        assert MetaOpDefLibrary.lower_op_name_to_raw[name.lower()] == name
        signature, function = MetaOpDefLibrary.get_op_info(name)
        assert function is getattr(tf.raw_ops, name)
        assert list(signature.parameters) == list(inspect.signature(function).parameters)
        assert MetaOpDefLibrary.opdef_signatures[name][0] is signature
        outputs = operator.op_def.obj.output_arg
        types = operator.output_meta_types()
        assert all(cls is TFlowMetaTensor for cls, _ in types)
        if not any(arg.number_attr or arg.type_list_attr for arg in outputs):
            assert len(types) == len(outputs)


def test_output_types_follow_the_inputs():
    arguments = mt.topkv2.input_args(np.ones(3), 2)
    assert list(arguments)[:3] == ["input", "k", "sorted"]
    assert [dtype for _, dtype in mt.topkv2.output_meta_types(arguments)] == [tf.float64, tf.int32]
    assert [t.dtype for t in mt.topkv2.op_args_to_operation_inputs(arguments)] == [tf.float64, tf.int32]
    assert mt.less.output_meta_types() == ((TFlowMetaTensor, tf.bool),)
    assert list(mt.topkv2.input_args(np.ones(3), 2, apply_defaults=False)) == ["input", "k"]


def test_there_is_one_definition_per_op_type(graph):
    definition = TFlowMetaOpDef(tf.exp(1.0).op.op_def)
    assert definition is TFlowMetaOpDef("Exp") is TFlowMetaOperator.get_metaopdef("exp") is mt.exp.op_def
    assert definition.reify().name == "Exp"
    assert list(definition.attr) == ["T"]


def test_a_registered_op_outside_raw_ops_has_a_signature_and_runs(graph):
    # Like an op from `tf.load_op_library`, this one is in the registry but has no function in tf.raw_ops.
    signature, function = MetaOpDefLibrary.get_op_info("_UnaryOpsComposition")
    assert list(signature.parameters) == ["x", "op_names", "name"]
    x = placeholder([])
    term = mt._UnaryOpsComposition(x, op_names=["Square", "Neg"])
    assert run([function(x, ["Square", "Neg"]), term.reify()], {x: 3.0}) == [-9.0, -9.0]


def test_a_custom_op_def_has_a_signature():
    opdef = OpDef(
        name="ZeroOut",
        input_arg=[{"name": "in", "type_attr": "T"}],
        output_arg=[{"name": "out", "type_attr": "T"}],
        attr=[{"name": "T", "type": "type"}, {"name": "keep", "type": "int", "default_value": {"i": 2}}],
    )
    assert str(MetaOpDefLibrary.make_opdef_sig(opdef)[0]) == "(in_, keep=2, name=None)"
    assert MetaOpDefLibrary.get_op_info(opdef)[0] == MetaOpDefLibrary.make_opdef_sig(opdef)[0]
    term = TFlowMetaOperator(opdef)(np.ones(2), keep=var("k"))
    assert term.dtype == tf.float64


def test_an_unknown_op_name_gets_the_nearest():
    with pytest.raises(TermError, match="'Conv2D'"):
        MetaOpDefLibrary.get_op_info("Conv2E")
