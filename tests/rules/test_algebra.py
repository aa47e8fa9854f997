import numpy as np
import pytest
import tensorflow as tf

from metatf import rewrite
from metatf.rules import ALGEBRA
from tests.rules.trial import Loose, normal, positive, settled, trial
from tests.support import op_counts, placeholder

exp, log, sqrt, reciprocal = tf.exp, tf.math.log, tf.sqrt, tf.math.reciprocal

LAWS = [
    ("minus_itself", lambda x, y, z: exp(x) - exp(x) + y),
    ("cancel_term", lambda x, y, z: (x + y + z) - x),
    ("cancel_term", lambda x, y, z: -y + (x + y)),
    ("cancel_minuend", lambda x, y, z: y - (x + y + z)),
    ("add_back", lambda x, y, z: (x - y) + y),
    ("add_back", lambda x, y, z: y - (y - x)),
    ("over_itself", lambda x, y, z: x / x),
    ("cancel_factor", lambda x, y, z: x * y * z / y),
    ("cancel_numerator", lambda x, y, z: y / (x * y)),
    ("multiply_back", lambda x, y, z: x / y * y),
    ("over_reciprocal", lambda x, y, z: x / (1 / y)),
    ("double_reciprocal", lambda x, y, z: reciprocal(reciprocal(x))),
    ("log_exp", lambda x, y, z: log(exp(x))),
    ("exp_log", lambda x, y, z: exp(log(x))),
    ("exp_product", lambda x, y, z: exp(x) * exp(y)),
    ("exp_quotient", lambda x, y, z: exp(x) / exp(y)),
    ("exp_power", lambda x, y, z: exp(x) ** y),
    ("log_scaled_exp", lambda x, y, z: log(exp(x) * y)),
    ("log_reciprocal", lambda x, y, z: log(1 / x)),
    ("log_sqrt", lambda x, y, z: log(sqrt(x))),
    ("first_power", lambda x, y, z: x**1),
    ("second_power", lambda x, y, z: (-x) ** 2),
    ("half_power", lambda x, y, z: x**0.5),
    ("inverse_power", lambda x, y, z: x**-1),
    ("inverse_root", lambda x, y, z: 1 / sqrt(x) + y**-0.5),
    ("root_of_square", lambda x, y, z: ((-x) ** 2) ** 0.5),
    ("square_of_root", lambda x, y, z: sqrt(x) ** 2),
    ("power_product", lambda x, y, z: x**y * x**z),
    ("power_quotient", lambda x, y, z: x**y / x**z),
    ("power_of_power", lambda x, y, z: (x**y) ** 3),
    ("common_factor", lambda x, y, z: x * y - z * x),
    ("common_divisor", lambda x, y, z: y / x + z / x),
]


@pytest.mark.parametrize(("name", "build"), LAWS, ids=[name for name, _ in LAWS])
@pytest.mark.parametrize("known", [True, False], ids=["known shapes", "unknown shapes"])
def test_a_law_keeps_values_and_broadcast_shapes(name, build, known):
    inputs = [positive(*shape, dtype=np.float64) for shape in ([1, 3], [2, 1], [3])]
    result = trial(ALGEBRA, build, *(inputs if known else map(Loose, inputs)))
    assert result.fired[name]
    result.assert_close(1e-12)


def test_cancelling_recovers_what_rounding_lost():
    result = trial(ALGEBRA, lambda x, y: (x + y) - y, np.float32([1, 2]), np.float32([1e10, 1e10]))
    assert (result.before.tolist(), result.after.tolist(), result.ops) == ([0, 0], [1, 2], {})


@pytest.mark.parametrize(
    "build",
    [
        lambda x, y: ((-x) ** 4) ** 0.25,
        lambda x, y: log(x) + log(y),
        lambda x, y: tf.cast(x * 9, tf.int32) // 2 * 2,
        lambda x, y: log(exp(tf.complex(x, y * 9))),
    ],
)
def test_what_is_no_law_of_real_numbers_or_no_gain_stays(build):
    assert not trial(ALGEBRA, build, positive(3), positive(3, seed=1)).fired


def test_work_that_others_need_is_not_done_twice():
    def build(x, y):
        product, power = x * y, exp(x)
        return tf.stack([product + x * 3, product, power * exp(y), power])

    assert not trial(ALGEBRA, build, positive(3), positive(3, seed=1)).fired


def test_two_random_draws_do_not_cancel(graph):
    old = tf.random.uniform([3]) - tf.random.uniform([3])
    assert rewrite(old, ALGEBRA) is old


def test_a_common_matrix_is_factored_out():
    inputs = normal(3, 3), normal(3, 3, seed=1), normal(3, 3, seed=2)
    for build in (lambda x, a, b: x @ a - x @ b, lambda x, a, b: a @ x + b @ x):
        result = trial(ALGEBRA, build, *inputs)
        assert result.ops["MatMul"] == 1
        result.assert_close()
    assert not trial(ALGEBRA, lambda x, a, b: x @ a + b @ x, *inputs).fired


def multiplications(tensor):
    if tensor.op.type != "MatMul":
        return 0
    inner = tensor.op.inputs[0].shape[0 if tensor.op.get_attr("transpose_a") else 1]
    return tensor.shape.num_elements() * inner + sum(map(multiplications, tensor.op.inputs))


def fewest(sizes):
    splits = range(1, len(sizes) - 1)
    costs = (fewest(sizes[: k + 1]) + fewest(sizes[k:]) + sizes[0] * sizes[k] * sizes[-1] for k in splits)
    return min(costs, default=0)


@pytest.mark.parametrize("seed", range(10))
def test_a_chain_with_any_brackets_and_transposes_gets_its_cheapest_order(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.choice([1, 2, 5, 12, 30], 7).tolist()
    flipped = rng.random(6) < 0.4
    inputs = [normal(*sizes[at : at + 2][:: -1 if flipped[at] else 1], seed=at) for at in range(6)]

    def build(*matrices):
        chain = list(zip(matrices, flipped.tolist(), strict=True))
        while len(chain) > 1:
            at = rng.integers(len(chain) - 1)
            (a, flip_a), (b, flip_b) = chain[at : at + 2]
            if len(chain) > 2 and rng.random() < 0.4:
                chain[at : at + 2] = [(tf.matmul(b, a, not flip_b, not flip_a), True)]
            else:
                chain[at : at + 2] = [(tf.matmul(a, b, flip_a, flip_b), False)]
        assert multiplications(rewrite(chain[0][0], ALGEBRA)) == fewest(sizes)
        return chain[0][0]

    trial(ALGEBRA, build, *inputs).assert_close()


def test_a_chain_keeps_a_shared_product_and_unknown_sizes(graph):
    a, v = placeholder([9, 9]), placeholder([9, 1])
    square = a @ a
    assert not settled([square @ v, square], ALGEBRA)[1]
    assert not settled((a @ a) @ placeholder([9, None]), ALGEBRA)[1]


def test_a_chain_longer_than_the_search_is_ordered_in_parts(graph):
    chain = a = placeholder([8, 8])
    for _ in range(39):
        chain = chain @ a
    new, _ = settled(chain @ placeholder([8, 1]), ALGEBRA)
    assert op_counts(new)["MatMul"] == 40 and multiplications(new) == 40 * 8 * 8
