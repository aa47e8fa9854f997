"""Profile an AlexNet, with its convolutions under a name of our own."""

import tensorflow as tf

from metatf import mt, profile, var

layers = tf.keras.layers
alexnet = tf.keras.Sequential(
    [
        layers.Input([227, 227, 3]),
        layers.Conv2D(96, 11, strides=4, activation="relu", name="conv1"),
        layers.Lambda(tf.nn.local_response_normalization, name="norm1"),
        layers.MaxPool2D(3, 2, name="pool1"),
        layers.Conv2D(256, 5, padding="same", activation="relu", name="conv2"),
        layers.Lambda(tf.nn.local_response_normalization, name="norm2"),
        layers.MaxPool2D(3, 2, name="pool2"),
        layers.Conv2D(384, 3, padding="same", activation="relu", name="conv3"),
        layers.Conv2D(384, 3, padding="same", activation="relu", name="conv4"),
        layers.Conv2D(256, 3, padding="same", activation="relu", name="conv5"),
        layers.MaxPool2D(3, 2, name="pool5"),
        layers.Flatten(name="flatten"),
        layers.Dense(4096, activation="relu", name="fc6"),
        layers.Dense(4096, activation="relu", name="fc7"),
        layers.Dense(1000, activation="softmax", name="fc8"),
    ],
    name="alexnet",
)
images = tf.random.uniform([1, 227, 227, 3], seed=0)

# A label goes on an op type, or on what a pattern matches: here only the max pools that follow a ReLU.
labels = {"Conv2D": "conv2D_LOVE", mt.max_pool(mt.relu(var()), attrs=var()): "last_pool"}

print("Each op as it is written:")
written = profile(alexnet, images, labels=labels, runs=5, optimize=False)
print(written)

print("\nAs TensorFlow runs it, with fused kernels:")
fused = profile(alexnet, images, labels=labels, runs=5)
print(fused)

calls = {row.name: row.calls for row in written.by_type()}
assert (calls["conv2D_LOVE"], calls["MaxPool"], calls["last_pool"]) == (5, 2, 1)
assert sum(row.calls for row in fused.by_type() if "conv2D_LOVE" in row.name) == 5
assert "Conv2D" not in f"{written}{fused}"
