import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.framework.attr_value_pb2 import AttrValue

from metatf import LoadError
from metatf.ops import values

ATTRS = [
    ("string", "SAME"), ("string", b"\xff\x00"), ("int", -3), ("float", 0.2), ("bool", True),
    ("type", tf.bfloat16), ("shape", [None, 3]), ("shape", None), ("func", "f"),
    ("tensor", np.eye(2)), ("tensor", np.array(["a", "é"])), ("tensor", np.zeros((0, 2), np.int8)),
    ("list(int)", [1, 2]), ("list(int)", []), ("list(float)", [0.1]), ("list(string)", ["a"]),
    ("list(bool)", [True]), ("list(type)", [tf.int8, "float32"]), ("list(shape)", [[], None]),
    ("list(func)", ["f", "g"]), ("list(tensor)", [np.ones(2)]), (None, [1.5]), (None, "text"),
]  # fmt: skip


@pytest.mark.parametrize(("kind", "value"), ATTRS)
def test_every_kind_of_attr_survives_encoding(kind, value):
    coerced = values.coerce(value, kind, lambda _: False)
    decoded = values.decode(AttrValue.FromString(values.encode(coerced, kind).SerializeToString()))
    assert values.same(decoded, coerced)
    assert hash(values.hash_key(decoded)) == hash(values.hash_key(coerced))


def test_arrays_are_the_same_only_bit_for_bit():
    assert values.same(np.array(np.nan), np.array(np.nan))
    assert not values.same(np.array(0.0), np.array(-0.0))
    assert not values.same(0.0, -0.0)
    assert not values.same(np.array(1, np.int32), np.array(1, np.int64))
    assert not values.same(np.ones(1), np.ones(()))


def huge(*listed):
    shape = tf.TensorShape([10**6, 10**6]).as_proto()
    return AttrValue(tensor={"dtype": "DT_FLOAT", "tensor_shape": shape, "float_val": listed})


def test_a_huge_constant_of_one_value_takes_no_memory():
    array = values.decode(huge(2.0))
    assert array[999_999, 5] == 2.0
    assert values.same(array, values.decode(huge(2.0)))
    assert values.encode(array, "tensor").ByteSize() < 100


def test_a_huge_padded_constant_is_refused():
    with pytest.raises(LoadError, match="1,000,000,000,000 elements"):
        values.decode(huge(1.0, 2.0))
