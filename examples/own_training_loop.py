"""Add the Mahalanobis loss to an existing Flax training loop, then detect outliers.

python examples/own_training_loop.py
"""

import flax.linen as nn
import jax
import optax
from sklearn.datasets import load_digits

import maha_jax

CLASS_COUNT = 6  # the digits from 6 to 9 are the outliers
FEATURE_DIM = 32
TRAIN_COUNT = 800
BATCH_SIZE = 80
EPOCH_COUNT = 20


class Network(nn.Module):
    """Maps pixels [n, 64] to logits [n, CLASS_COUNT] and features [n, FEATURE_DIM]."""

    @nn.compact
    def __call__(self, pixels):
        features = nn.relu(nn.Dense(FEATURE_DIM)(nn.relu(nn.Dense(128)(pixels))))
        return nn.Dense(CLASS_COUNT)(features), features


all_pixels, all_labels = load_digits(return_X_y=True)
all_pixels = all_pixels / 16
is_known_class = all_labels < CLASS_COUNT
train_pixels = all_pixels[is_known_class][:TRAIN_COUNT]
train_labels = all_labels[is_known_class][:TRAIN_COUNT]
test_pixels = all_pixels[is_known_class][TRAIN_COUNT:]
outlier_pixels = all_pixels[~is_known_class]

network = Network()
optimizer = optax.adam(3e-3)
params = network.init(jax.random.key(0), train_pixels[:1])
optimizer_state = optimizer.init(params)
gaussians = maha_jax.init_gaussians(num_classes=CLASS_COUNT, dim=FEATURE_DIM)  # 1. Add the class statistics.


@jax.jit
def train_step(params, optimizer_state, gaussians, pixels, labels):
    """Returns `params`, `optimizer_state` and `gaussians` after one update on a batch."""

    def compute_loss(params):
        logits, features = network.apply(params, pixels)
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        mahalanobis_term, new_gaussians = maha_jax.mahalanobis_loss(gaussians, features, labels)  # 2. Add the loss.
        return 0.5 * cross_entropy + 0.5 * mahalanobis_term, new_gaussians

    gradients, gaussians = jax.grad(compute_loss, has_aux=True)(params)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state)
    return optax.apply_updates(params, updates), optimizer_state, gaussians


for _ in range(EPOCH_COUNT):
    for start in range(0, TRAIN_COUNT, BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        params, optimizer_state, gaussians = train_step(
            params, optimizer_state, gaussians, train_pixels[batch], train_labels[batch]
        )

_, train_features = network.apply(params, train_pixels)
_, test_features = network.apply(params, test_pixels)
_, outlier_features = network.apply(params, outlier_pixels)
detector = maha_jax.fit_detector("rmd", train_features, train_labels)  # 3. Fit a detector, and compute scores.
metrics = maha_jax.ood_metrics(detector.score(test_features), detector.score(outlier_features))
print(f"AUROC {metrics['auroc']:.3f}")
