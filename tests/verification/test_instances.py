"""Instances of an op, with all its operands and attrs left open, are graphs that TensorFlow runs."""

import contextlib

import pytest
import tensorflow as tf

from metatf import Rule, TFlowMetaOp, TFlowMetaOpDef, check_rule, mt, rule, var
from metatf.errors import RunError
from metatf.extend import with_inputs
from metatf.ops.examples import Unfit
from metatf.running import runner_for
from metatf.verification.rule_check.instances import Instantiation

OPS = """AddN ArgMax AvgPool BatchMatMulV2 BiasAdd BroadcastTo Cast Cholesky ClipByValue ConcatV2 Conv2D
Cumsum Einsum LRN OneHot MatrixBandPart MatrixDiagV3 MatrixDiagPartV3
DepthwiseConv2dNative Equal ExpandDims Fill FusedBatchNormV3 GatherV2 MatMul MatrixSolve MaxPool
Mean MirrorPad Pack Pad PadV2 RandomUniform Range Reshape ReverseV2 Select SelectV2 Slice Softmax Split
Squeeze SpaceToDepth DepthToSpace StridedSlice Tile TopKV2 Transpose Unpack"""


@pytest.mark.parametrize("op_type", OPS.split())
@pytest.mark.sweep(quick=range(0, 49, 4))
def test_an_open_op_often_gives_a_graph_that_runs(op_type):
    pattern, ran = TFlowMetaOp(TFlowMetaOpDef(op_type), var(), var()), 0
    for seed in range(20):
        maker = Instantiation(seed, tf.float32, [tf.float32, tf.int32], ["signed"], 4)
        with (
            contextlib.suppress(Unfit, RunError),
            runner_for(maker.outputs([pattern]), optimize=False) as runner,
        ):
            ran += bool(runner())
    assert ran >= 4


x, y, a, b, c, d = map(var, "xyabcd")
TRUE_OF_USUAL_OPERANDS = {
    "a vector of conditions": Rule(mt.Select(a, x, y), mt.SelectV2(a, x, y)),
    "a negative padding": Rule(mt.relu(mt.PadV2(x, a, b)), mt.PadV2(mt.relu(x), a, b)),
    "a negative off value": Rule(mt.relu(mt.OneHot(x, a, b, c)), mt.OneHot(x, a, b, c)),
    "a fraction as on value": Rule(mt.floor(mt.OneHot(x, a, b, c)), mt.OneHot(x, a, b, c)),
    "a negative range": Rule(mt.abs(mt.Range(a, b, c)), mt.Range(a, b, c)),
    "a range of fractions": Rule(mt.floor(mt.Range(a, b, c)), mt.Range(a, b, c)),
    "a fraction off the diagonal": Rule(
        mt.floor(mt.MatrixDiagV3(x, a, b, c, d)), mt.MatrixDiagV3(mt.floor(x), a, b, c, d)
    ),
}


@pytest.mark.parametrize("name", TRUE_OF_USUAL_OPERANDS)
def test_a_rule_that_holds_only_for_the_usual_operands_is_caught(name):
    report = check_rule(TRUE_OF_USUAL_OPERANDS[name], values="ordinary")
    assert not report.ok and "changes a result" in str(report), report


@pytest.mark.parametrize("examples", [[], [(lambda t: tf.reduce_sum(-t), tf.TensorSpec([3]))]])
def test_a_rule_for_op_types_is_tried_on_each_over_the_operands_that_it_looks_into(examples):
    def sign_last(m):
        operand, axes = m.root.op.inputs
        if operand.op.type == "Neg":
            return -with_inputs(m.root.op, (operand.op.inputs[0], axes)).outputs[0]

    def check(*types):
        made = rule(types, looks_into="Neg", examples=examples)(sign_last)
        return check_rule(made, values="ordinary", dtypes=[tf.float32])

    assert check("Sum").ok
    assert check("Sum", "Max").counter_example.before.op.type == "Max"
