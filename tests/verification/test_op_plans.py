"""Instances of an op, with all its operands and attrs left open, are graphs that TensorFlow runs."""

import contextlib

import pytest
import tensorflow as tf

from metatf import TFlowMetaOp, TFlowMetaOpDef, var
from metatf.errors import RunError
from metatf.running import runner_for
from metatf.verification.rule_check.choices import Unfit
from metatf.verification.rule_check.instances import Instantiation

OPS = """AddN ArgMax AvgPool BatchMatMulV2 BiasAdd BroadcastTo Cast Cholesky ClipByValue ConcatV2 Conv2D
Cumsum Einsum LRN OneHot MatrixBandPart MatrixDiagV3 MatrixDiagPartV3
DepthwiseConv2dNative Equal ExpandDims Fill FusedBatchNormV3 GatherV2 MatMul MatrixSolve MaxPool
Mean MirrorPad Pack Pad PadV2 RandomUniform Range Reshape ReverseV2 SelectV2 Slice Softmax Split Squeeze
StridedSlice Tile TopKV2 Transpose Unpack"""


@pytest.mark.parametrize("op_type", OPS.split())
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
