"""Replace every Relu in a traced ResNet50 with one rule, and check that the logits agree."""

import keras
import numpy as np
import tensorflow as tf

from metatf import Rule, Trace, find, mt, rewrite, tf_dprint, var

keras.utils.set_random_seed(0)
model = keras.applications.ResNet50(weights=None, classifier_activation=None, input_shape=(96, 96, 3))
images = tf.random.normal([8, 96, 96, 3])

# Fit the batch-norm statistics and compare logits: an untrained softmax is nearly uniform, and hides errors.
for layer in model.layers:
    if isinstance(layer, keras.layers.BatchNormalization):
        layer.momentum = 0.0
model(images, training=True)
before = tf.function(lambda batch: model(batch, training=False)).get_concrete_function(images)

x = var("x")
trace = Trace()
after = rewrite(before, [Rule(mt.relu(x), mt.maximum(x, 0), name="relu as maximum")], trace=trace)

print("ResNet50's first activation, before and after:\n")
tf_dprint(find(before, mt.relu(x))[0].root, depth_upper=2)
print()
tf_dprint(find(after, mt.maximum(x, 0))[0].root, depth_upper=2)
print(f"\n{trace}\n")

counts = [len(find(f, pattern)) for f in (before, after) for pattern in (mt.relu(x), mt.maximum(x, 0))]
old, new = before(images).numpy(), after(images).numpy()
print("before: {} Relu, {} Maximum; after: {} Relu, {} Maximum".format(*counts))
print(
    f"logits span {old.min():.2f} to {old.max():.2f}, and differ by at most {np.abs(new - old).max():.1e}\n"
)

assert counts == [49, 0, 0, 49]
assert old.std(axis=0).mean() > 0.05, "the logits must depend on the image"
np.testing.assert_allclose(new, old, atol=1e-3)
