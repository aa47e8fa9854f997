"""More array programs as people write them, each beside a fast form, in varied spellings.

`PROGRAMS` maps a name to `(naive, fast, shapes)`. Both take float32 tensors of those shapes.
"""

import tensorflow as tf

T, la, total, mean, einsum = tf.transpose, tf.linalg, tf.reduce_sum, tf.reduce_mean, tf.einsum
mv = tf.linalg.matvec


def ids(x, count):
    return tf.cast(tf.abs(x) * 1000, tf.int32) % count


def rows(table, indices):
    """As a product with a one-hot matrix gives them: zeros for an index out of range."""
    inside = tf.clip_by_value(indices, 0, table.shape[0] - 1)
    return tf.gather(table, inside) * tf.cast(inside == indices, table.dtype)[..., None]


def kron(a, b):
    shape = a.shape[0] * b.shape[0], a.shape[1] * b.shape[1]
    return tf.reshape(a[:, None, :, None] * b[None, :, None, :], shape)


def squares(a):
    return total(a * a, -1)


def distances(a, b):
    return squares(a)[..., None] + squares(b)[..., None, :] - 2 * tf.matmul(a, b, transpose_b=True)


def repeat_for(x, c):
    return tf.tile(c, [tf.shape(x)[0], 1])


PROGRAMS = {
    "matvec_chain": (
        lambda a, b, c, v: mv(a @ b @ c, v),
        lambda a, b, c, v: mv(a, mv(b, mv(c, v))),
        [(400, 400)] * 3 + [(400,)],
    ),
    "tensordot_chain": (
        lambda x, a, b: tf.tensordot(tf.tensordot(x, a, 1), b, 1),
        lambda x, a, b: x @ (a @ b),
        [(8, 256, 64), (64, 512), (512, 16)],
    ),
    "tensordot_open_batch": (
        lambda x, a, b: tf.tensordot(tf.tensordot(x, a, 1), b, 1),
        lambda x, a, b: x @ (a @ b),
        [(8, 256, 64), (64, 512), (512, 16)],
    ),
    "kronecker_times_a_vector": (
        lambda a, b, v: kron(a, b) @ v,
        lambda a, b, v: tf.reshape(a @ tf.reshape(v, [40, 40]) @ T(b), [-1, 1]),
        [(40, 40), (40, 40), (1600, 1)],
    ),
    "kronecker_trace": (
        lambda a, b: la.trace(tf.reshape(einsum("ij,kl->ikjl", a, b), [1600, 1600])),
        lambda a, b: la.trace(a) * la.trace(b),
        [(40, 40), (40, 40)],
    ),
    "householder": (
        lambda v, x: (tf.eye(800) - 2 * v[:, None] * v[None] / total(v * v)) @ x,
        lambda v, x: x - v[:, None] * ((2 * v[None] / total(v * v)) @ x),
        [(800,), (800, 32)],
    ),
    "ridge_product": (
        lambda x, v: mv(tf.matmul(x, x, transpose_a=True) + 0.1 * tf.eye(600), v),
        lambda x, v: mv(x, mv(x, v), transpose_a=True) + 0.1 * v,
        [(1000, 600), (600,)],
    ),
    "diagonal_plus_low_rank": (
        lambda d, u, x: (la.diag(d) + u @ T(u)) @ x,
        lambda d, u, x: d[:, None] * x + u @ tf.matmul(u, x, transpose_a=True),
        [(1200,), (1200, 8), (1200, 4)],
    ),
    "normalized_adjacency": (
        lambda d, a, x: la.diag(d) @ a @ la.diag(d) @ x,
        lambda d, a, x: d[:, None] * (a @ (d[:, None] * x)),
        [(600,), (600, 600), (600, 16)],
    ),
    "batched_diagonal_scaling": (
        lambda a, d: a @ la.diag(d),
        lambda a, d: a * d[:, None],
        [(16, 128, 256), (16, 256)],
    ),
    "centring_matrix": (
        lambda x: (tf.eye(1000) - tf.ones([1000, 1000]) / 1000) @ x,
        lambda x: x - mean(x, 0),
        [(1000, 64)],
    ),
    "identity_plus_gram_open_batch": (
        lambda x, w: (tf.eye(tf.shape(x)[0]) + x @ T(x)) @ (x @ w),
        lambda x, w: x @ (w + tf.matmul(x, x @ w, transpose_a=True)),
        [(1000, 64), (64, 4)],
    ),
    "trace_of_three": (
        lambda a, b, c: la.trace(a @ b @ c),
        lambda a, b, c: total((c @ a) * T(b)),
        [(1000, 32), (32, 500), (500, 1000)],
    ),
    "diagonal_by_a_mask": (
        lambda a, b: total((a @ T(b)) * tf.eye(1000), 1),
        lambda a, b: total(a * b, 1),
        [(1000, 128), (1000, 128)],
    ),
    "batched_diagonal": (
        lambda q, k: einsum("bii->bi", einsum("bid,bjd->bij", q, k)),
        lambda q, k: total(q * k, -1),
        [(8, 256, 64)] * 2,
    ),
    "norm_of_a_low_rank_matrix": (
        lambda u, v: tf.norm(u @ T(v)),
        lambda u, v: tf.sqrt(total((T(u) @ u) * (T(v) @ v))),
        [(1500, 16), (1200, 16)],
    ),
    "sum_of_all_scores": (
        lambda a, b: mean(einsum("id,jd->ij", a, b)),
        lambda a, b: total(mean(a, 0) * mean(b, 0)),
        [(1000, 128), (1200, 128)],
    ),
    "pooled_dense_open_batch": (
        lambda x, w, b: mean(einsum("btd,de->bte", x, w) + b, 1),
        lambda x, w, b: mean(x, 1) @ w + b,
        [(8, 256, 256), (256, 256), (256,)],
    ),
    "covariance_by_outer_products": (
        lambda x: mean((x - mean(x, 0))[:, :, None] * (x - mean(x, 0))[:, None, :], 0),
        lambda x: tf.matmul(x - mean(x, 0), x - mean(x, 0), transpose_a=True) / 1000,
        [(1000, 64)],
    ),
    "weighted_values_by_broadcasting": (
        lambda p, v: total(tf.expand_dims(tf.nn.softmax(p), -1) * tf.expand_dims(v, 1), 2),
        lambda p, v: tf.nn.softmax(p) @ v,
        [(8, 96, 96), (8, 96, 64)],
    ),
    "normalized_linear_attention": (
        lambda q, k, v: (
            (q**2 @ la.matrix_transpose(k**2))
            / total(q**2 @ la.matrix_transpose(k**2), -1, keepdims=True)
            @ v
        ),
        lambda q, k, v: (
            q**2
            @ tf.matmul(k**2, v, transpose_a=True)
            / total(q**2 * total(k**2, -2, keepdims=True), -1, keepdims=True)
        ),
        [(2, 2, 768, 16)] * 3,
    ),
    "rbf_kernel": (
        lambda a, b: tf.exp(-total((tf.expand_dims(a, 1) - tf.expand_dims(b, 0)) ** 2, 2) / 128),
        lambda a, b: tf.exp(distances(a, b) / -128),
        [(300, 64), (400, 64)],
    ),
    "batched_distances_open_batch": (
        lambda a, b: mean(tf.math.squared_difference(a[:, :, None], b[:, None]), -1),
        lambda a, b: distances(a, b) / 64,
        [(4, 128, 64), (4, 160, 64)],
    ),
    "distances_by_tiling": (
        lambda a, b: tf.norm(tf.tile(a[:, None], [1, 400, 1]) - tf.tile(b[None], [300, 1, 1]), axis=-1),
        lambda a, b: tf.sqrt(distances(a, b)),
        [(300, 64), (400, 64)],
    ),
    "mahalanobis": (
        lambda a, b, m: einsum("ijd,de,ije->ij", a[:, None] - b, m, a[:, None] - b),
        lambda a, b, m: total(a @ m * a, 1)[:, None] + total(b @ m * b, 1) - a @ (m + T(m)) @ T(b),
        [(200, 48), (300, 48), (48, 48)],
    ),
    "adapter_open_batch": (
        lambda x, w, a, b: einsum("btd,de->bte", x, w + 0.5 * einsum("dr,re->de", a, b)),
        lambda x, w, a, b: x @ w + (x @ a * 0.5) @ b,
        [(2, 2, 1024), (1024, 1024), (1024, 16), (16, 1024)],
    ),
    "mixture_of_weights": (
        lambda x, g, w: einsum("bi,bio->bo", x, einsum("be,eio->bio", g, w)),
        lambda x, g, w: einsum("beo,be->bo", einsum("bi,eio->beo", x, w), g),
        [(128, 128), (128, 4), (4, 128, 128)],
    ),
    "shared_factor": (
        lambda x, a, b, c: x @ a + x @ b - 2 * (x @ c),
        lambda x, a, b, c: x @ (a + b - 2 * c),
        [(2000, 128)] + [(128, 128)] * 3,
    ),
    "first_token_of_a_network": (
        lambda x, a, b: (tf.nn.gelu(x @ a) @ b + x)[:, 0, :],
        lambda x, a, b: tf.nn.gelu(x[:, 0] @ a) @ b + x[:, 0],
        [(4, 128, 128), (128, 512), (512, 128)],
    ),
    "last_query_open_batch": (
        lambda q, k, v: (tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 8) @ v)[:, -1],
        lambda q, k, v: (tf.nn.softmax(tf.matmul(q[:, -1:], k, transpose_b=True) / 8) @ v)[:, 0],
        [(4, 384, 64)] * 3,
    ),
    "corner_of_a_product": (
        lambda a, b: tf.nn.relu(a @ b)[:16, ::8],
        lambda a, b: tf.nn.relu(a[:16] @ b[:, ::8]),
        [(800, 256), (256, 800)],
    ),
    "sampled_columns": (
        lambda x, w, b, i: tf.gather(tf.nn.bias_add(x @ w, b), ids(i, 5000), axis=1),
        lambda x, w, b, i: x @ tf.gather(w, ids(i, 5000), axis=1) + tf.gather(b, ids(i, 5000)),
        [(128, 128), (128, 5000), (5000,), (64,)],
    ),
    "entries_of_a_product": (
        lambda u, v, i, j: tf.gather_nd(u @ T(v), tf.stack([ids(i, 1500), ids(j, 1200)], 1)),
        lambda u, v, i, j: total(tf.gather(u, ids(i, 1500)) * tf.gather(v, ids(j, 1200)), 1),
        [(1500, 64), (1200, 64), (500,), (500,)],
    ),
    "logit_of_the_label": (
        lambda x, w, i: total((x @ w) * tf.one_hot(ids(i, 4000), 4000), 1),
        lambda x, w, i: total(x * T(tf.gather(w, ids(i, 4000), axis=1)), 1),
        [(256, 128), (128, 4000), (256,)],
    ),
    "one_column_for_each_row": (
        lambda x, w, i: tf.gather(x @ w, ids(i, 4000), batch_dims=1),
        lambda x, w, i: total(x * T(tf.gather(w, ids(i, 4000), axis=1)), 1),
        [(256, 128), (128, 4000), (256,)],
    ),
    "bag_of_words": (
        lambda i, w: total(tf.one_hot(ids(i, 3000), 3000), 1) @ w,
        lambda i, w: total(rows(w, ids(i, 3000)), 1),
        [(64, 16), (3000, 64)],
    ),
    "class_sums": (
        lambda i, x: einsum("nc,nd->cd", tf.one_hot(ids(i, 1000), 1000), x),
        lambda i, x: tf.math.unsorted_segment_sum(x, ids(i, 1000), 1000),
        [(2000,), (2000, 64)],
    ),
    "projected_table": (
        lambda i, e, w: tf.nn.embedding_lookup(tf.tanh(e @ w), ids(i, 5000)),
        lambda i, e, w: tf.tanh(tf.gather(e, ids(i, 5000)) @ w),
        [(4, 16), (5000, 128), (128, 128)],
    ),
    "messages_on_edges": (
        lambda h, i, j, w: tf.concat([tf.gather(h, ids(i, 200)), tf.gather(h, ids(j, 200))], 1) @ w,
        lambda h, i, j, w: tf.gather(h @ w[:128], ids(i, 200)) + tf.gather(h @ w[128:], ids(j, 200)),
        [(200, 128), (8000,), (8000,), (256, 64)],
    ),
    "all_pairs_layer": (
        lambda a, b, w: tf.concat([tf.tile(a[:, None], [1, 96, 1]), tf.tile(b[None], [96, 1, 1])], -1) @ w,
        lambda a, b, w: (a @ w[:128])[:, None] + b @ w[128:],
        [(96, 128), (96, 128), (256, 32)],
    ),
    "context_open_batch": (
        lambda x, c, w: tf.concat([x, repeat_for(x, c)], 1) @ w,
        lambda x, c, w: x @ w[:32] + c @ w[32:],
        [(2000, 32), (1, 480), (512, 128)],
    ),
    "repeated_rows": (
        lambda x, w: tf.tanh(tf.repeat(x, 16, axis=0) @ w),
        lambda x, w: tf.repeat(tf.tanh(x @ w), 16, axis=0),
        [(128, 512), (512, 128)],
    ),
    "broadcast_weights": (
        lambda x, c, w: x + tf.broadcast_to(c[:, None], [8, 256, 256]) @ tf.tile(w[None], [8, 1, 1]),
        lambda x, c, w: x + (c @ w)[:, None],
        [(8, 256, 128), (8, 256), (256, 128)],
    ),
    "sum_of_a_stack": (
        lambda x, a, b, c: mean(tf.stack([x @ a, x @ b, x @ c]), 0),
        lambda x, a, b, c: x @ ((a + b + c) / 3),
        [(2000, 128)] + [(128, 128)] * 3,
    ),
    "block_diagonal": (
        lambda a, b, x: tf.concat([tf.pad(a, [[0, 0], [0, 500]]), tf.pad(b, [[0, 0], [500, 0]])], 0) @ x,
        lambda a, b, x: tf.concat([a @ x[:500], b @ x[500:]], 0),
        [(500, 500), (500, 500), (1000, 16)],
    ),
    "matrix_power_times_a_vector": (
        lambda a, v: (tf.eye(400) + a + a @ a / 2 + a @ a @ a / 6) @ v,
        lambda a, v: v + a @ (v + a @ (v + a @ v / 3) / 2),
        [(400, 400), (400, 1)],
    ),
    "last_position_after_a_norm": (
        lambda x, g, w: (
            g * (x - mean(x, -1, True)) * tf.math.rsqrt(tf.nn.moments(x, -1, keepdims=True)[1]) @ w
        )[:, -1],
        lambda x, g, w: (
            g
            * (x[:, -1] - mean(x[:, -1], -1, True))
            * tf.math.rsqrt(tf.nn.moments(x[:, -1], -1, keepdims=True)[1])
            @ w
        ),
        [(4, 128, 128), (128,), (128, 1000)],
    ),
    "rows_of_a_log_sum": (
        lambda x, w: tf.where(x @ w > 0, x @ w, 0.1 * (x @ w))[:8] - tf.reduce_logsumexp(x @ w, 1, True)[:8],
        lambda x, w: tf.nn.leaky_relu(x[:8] @ w, 0.1) - tf.reduce_logsumexp(x[:8] @ w, 1, True),
        [(1000, 128), (128, 512)],
    ),
    "variance_of_a_kernel": (
        lambda k, a: la.diag_part(tf.exp(k @ T(k) / 64) - tf.matmul(a, a, transpose_a=True)),
        lambda k, a: tf.exp(squares(k) / 64) - squares(T(a)),
        [(1000, 64), (128, 1000)],
    ),
    "linear_attention_open_batch": (
        lambda q, k, v: q @ la.matrix_transpose(k) @ v,
        lambda q, k, v: q @ tf.matmul(k, v, transpose_a=True),
        [(4, 768, 32)] * 3,
    ),
    "computed_position": (
        lambda x, w, i: tf.tanh(x @ w)[:, ids(i, 128)],
        lambda x, w, i: tf.tanh(x[:, ids(i, 128)] @ w),
        [(8, 128, 256), (256, 256), ()],
    ),
    "pooled_nodes": (
        lambda x, w, i: tf.math.unsorted_segment_sum(x @ w, ids(i, 16), 16),
        lambda x, w, i: tf.math.unsorted_segment_sum(x, ids(i, 16), 16) @ w,
        [(4000, 128), (128, 256), (4000,)],
    ),
    "one_hot_by_comparing": (
        lambda i, w: tf.cast(ids(i, 3000)[:, None] == tf.range(3000), tf.float32) @ w,
        lambda i, w: rows(w, ids(i, 3000)),
        [(256,), (3000, 128)],
    ),
    "network_on_a_context_open_batch": (
        lambda x, c, a, b: x + tf.nn.softmax(repeat_for(x, c) @ a) @ b,
        lambda x, c, a, b: x + tf.nn.softmax(c @ a) @ b,
        [(1000, 64), (1, 256), (256, 256), (256, 64)],
    ),
    "cropped_convolution": (
        lambda x, w: tf.nn.relu(tf.nn.conv2d(x, w, 1, "SAME"))[:1, ..., :8],
        lambda x, w: tf.nn.relu(tf.nn.conv2d(x[:1], w[..., :8], 1, "SAME")),
        [(8, 28, 28, 32), (3, 3, 32, 64)],
    ),
    "pooled_pointwise_convolution": (
        lambda x, w: mean(tf.nn.conv2d(x, w, 1, "SAME"), [1, 2]),
        lambda x, w: mean(x, [1, 2]) @ w[0, 0],
        [(4, 28, 28, 128), (1, 1, 128, 256)],
    ),
}


def specs(name, shapes):
    """The signature of a program. With an open batch, each argument that looks like the first has it."""
    batched = (len(shapes[0]), shapes[0][:1]) if name.endswith("open_batch") else None
    return [tf.TensorSpec((None, *it[1:]) if (len(it), it[:1]) == batched else it) for it in shapes]
