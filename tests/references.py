"""Reference implementations of the detectors and of DINOv2, written directly from their definitions, in float64."""

import numpy as np
from scipy.special import logit, logsumexp, ndtr, softmax

HEAD_COUNT = 6
PATCH_SIZE = 14
BLOCK_NAMES = [f"encoder.layer.{index}" for index in range(12)]


def normalize_to_unit_norm(rows):
    """Scales each row of `rows` [n, d] to unit L2 norm."""
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def compute_squared_distances(points, mean, covariance):
    """Returns the squared Mahalanobis distances [n] of `points` [n, d] from `mean` [d]."""
    offsets = (points - mean).T
    return np.sum(offsets * np.linalg.solve(covariance, offsets), axis=0)


def _compute_mahalanobis_scores(train_features, labels, queries, is_relative):
    means = {label: train_features[labels == label].mean(axis=0) for label in np.unique(labels)}
    residuals = np.array([row - means[label] for row, label in zip(train_features, labels, strict=True)])
    tied_covariance = residuals.T @ residuals / len(train_features)
    min_distances = np.min(
        [compute_squared_distances(queries, mean, tied_covariance) for mean in means.values()], axis=0
    )
    if not is_relative:
        return -min_distances
    return (
        compute_squared_distances(queries, train_features.mean(axis=0), np.cov(train_features.T, bias=True))
        - min_distances
    )


def compute_reference_scores(name, train_features, labels, head, queries):
    """Scores `queries` with detector `name` and its default options.

    Args:
      name: a key of `DETECTORS`.
      train_features: [n, d].
      labels: [n].
      head: (weights [d, k], bias [k]).
      queries: [m, d], the features to score.

    Returns:
      Scores [m].
    """
    train_features, queries, weights, bias = (
        np.asarray(array, np.float64) for array in (train_features, queries, *head)
    )
    example_count, dim = train_features.shape
    logits = queries @ weights + bias
    train_logits = train_features @ weights + bias
    energy = logsumexp(logits, axis=1)
    centred_queries = queries - train_features.mean(axis=0)

    def compute_energy(features):
        return logsumexp(np.asarray(features) @ weights + bias, axis=1)

    def find_top_indices(query, percentile):
        return np.argsort(-query, kind="stable")[: dim - round(dim * percentile / 100)]

    def binarize_activations(query):
        top_indices = find_top_indices(query, 90)
        return np.isin(np.arange(dim), top_indices) * query.sum() / len(top_indices)

    def scale_activations(query):
        return query * np.exp(query.sum() / query[find_top_indices(query, 85)].sum())

    def sum_boundary_distances(query_logits):
        predicted_label = query_logits.argmax()
        return sum(
            abs(query_logits[predicted_label] - query_logits[label])
            / np.linalg.norm(weights[:, predicted_label] - weights[:, label])
            for label in range(len(bias))
            if label != predicted_label
        )

    match name:
        case "msp":
            return logit(softmax(logits, axis=1).max(axis=1))
        case "maxlogit":
            return logits.max(axis=1)
        case "energy":
            return energy
        case "gen":
            top_probabilities = np.sort(softmax(logits, axis=1))[:, -100:]
            return -np.log(np.sum(top_probabilities**0.1 * (1 - top_probabilities) ** 0.1, axis=1))
        case "md" | "rmd":
            return _compute_mahalanobis_scores(train_features, labels, queries, is_relative=name == "rmd")
        case "md++" | "rmd++":
            return _compute_mahalanobis_scores(
                normalize_to_unit_norm(train_features),
                labels,
                normalize_to_unit_norm(queries),
                is_relative=name == "rmd++",
            )
        case "knn":
            bank = normalize_to_unit_norm(train_features)
            return np.array(
                [-np.sort(np.sum((bank - query) ** 2, axis=1))[49] for query in normalize_to_unit_norm(queries)]
            )
        case "vim":
            origin = -np.linalg.pinv(weights.T) @ bias
            principal_directions = np.linalg.svd(train_features - origin, full_matrices=False).Vh[: dim // 2]
            residual_projection = np.eye(dim) - principal_directions.T @ principal_directions
            train_residual_norms = np.linalg.norm((train_features - origin) @ residual_projection, axis=1)
            scale = train_logits.max(axis=1).mean() / train_residual_norms.mean()
            return energy - scale * np.linalg.norm((queries - origin) @ residual_projection, axis=1)
        case "react":
            return compute_energy(np.minimum(queries, np.percentile(train_features, 90)))
        case "ash":
            return compute_energy([binarize_activations(query) for query in queries])
        case "scale":
            return compute_energy([scale_activations(query) for query in queries])
        case "nnguide":
            bank_rows = np.random.default_rng(0).permutation(example_count)[: max(example_count // 100, 100)]
            bank = (
                normalize_to_unit_norm(train_features[bank_rows]) * logsumexp(train_logits[bank_rows], axis=1)[:, None]
            )
            return energy * np.sort(normalize_to_unit_norm(queries) @ bank.T)[:, -100:].mean(axis=1)
        case "fdbd":
            return [sum_boundary_distances(row) for row in logits] / np.linalg.norm(centred_queries, axis=1)
        case "nci":
            alignment = np.sum(weights.T[logits.argmax(axis=1)] * normalize_to_unit_norm(centred_queries), axis=1)
            return alignment + 1e-4 * np.abs(queries).sum(axis=1)
    raise AssertionError(f"Detector {name!r} has no reference implementation.")


def make_dinov2_tensors(head_dim, grid_size=2, seed=0):
    """Returns random float32 DINOv2 weights, under the names that Hugging Face Transformers uses.

    Args:
      head_dim: the size of each of the 6 attention heads.
      grid_size: the number of patches along each side of the position embedding's grid.
      seed: the random seed.
    """
    rng = np.random.default_rng(seed)
    dim = HEAD_COUNT * head_dim
    tensors = {
        "embeddings.cls_token": rng.normal(size=(1, 1, dim)) / 10,
        "embeddings.mask_token": np.zeros((1, dim)),
        "embeddings.position_embeddings": rng.normal(size=(1, 1 + grid_size**2, dim)) / 10,
    }
    weight_shapes = {"embeddings.patch_embeddings.projection": (dim, 3, PATCH_SIZE, PATCH_SIZE), "layernorm": (dim,)}
    for block in BLOCK_NAMES:
        weight_shapes |= {
            f"{block}.attention.attention.query": (dim, dim),
            f"{block}.attention.attention.key": (dim, dim),
            f"{block}.attention.attention.value": (dim, dim),
            f"{block}.attention.output.dense": (dim, dim),
            f"{block}.norm1": (dim,),
            f"{block}.norm2": (dim,),
            f"{block}.mlp.fc1": (4 * dim, dim),
            f"{block}.mlp.fc2": (dim, 4 * dim),
        }
        tensors[f"{block}.layer_scale1.lambda1"] = rng.uniform(0.1, 0.3, dim)
        tensors[f"{block}.layer_scale2.lambda1"] = rng.uniform(0.1, 0.3, dim)
    for name, shape in weight_shapes.items():
        is_layer_norm = len(shape) == 1
        if is_layer_norm:
            tensors[f"{name}.weight"] = rng.uniform(0.8, 1.2, shape)
        else:
            fan_in = np.prod(shape[1:])
            tensors[f"{name}.weight"] = rng.normal(size=shape) / np.sqrt(fan_in)
        tensors[f"{name}.bias"] = rng.normal(size=shape[0]) / 20
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def compute_dinov2_class_token(tensors, image):
    """Returns DINOv2's final class token [d] for one normalised, square `image` [size, size, 3].

    Attention is computed one head at a time, and every token passes through every block.
    """

    def apply_linear(name, inputs):
        bias = tensors[f"{name}.bias"]
        return inputs @ tensors[f"{name}.weight"].reshape(len(bias), -1).T + bias

    def apply_layer_norm(name, inputs):
        normalized = (inputs - inputs.mean(axis=1, keepdims=True)) / np.sqrt(inputs.var(axis=1, keepdims=True) + 1e-6)
        return normalized * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def apply_attention(block, inputs):
        queries, keys, values = (
            np.hsplit(apply_linear(f"{block}.attention.attention.{name}", inputs), HEAD_COUNT)
            for name in ("query", "key", "value")
        )
        head_outputs = [
            softmax(query @ key.T / np.sqrt(query.shape[1]), axis=1) @ value
            for query, key, value in zip(queries, keys, values, strict=True)
        ]
        return apply_linear(f"{block}.attention.output.dense", np.hstack(head_outputs))

    def apply_mlp(block, inputs):
        hidden = apply_linear(f"{block}.mlp.fc1", inputs)
        return apply_linear(f"{block}.mlp.fc2", hidden * ndtr(hidden))

    offsets = range(0, len(image), PATCH_SIZE)
    patches = [
        image[top : top + PATCH_SIZE, left : left + PATCH_SIZE].transpose(2, 0, 1).ravel()
        for top in offsets
        for left in offsets
    ]
    patch_tokens = apply_linear("embeddings.patch_embeddings.projection", np.array(patches))
    tokens = np.vstack([tensors["embeddings.cls_token"][0], patch_tokens])
    tokens = tokens + tensors["embeddings.position_embeddings"][0]
    for block in BLOCK_NAMES:
        attention_output = apply_attention(block, apply_layer_norm(f"{block}.norm1", tokens))
        tokens = tokens + tensors[f"{block}.layer_scale1.lambda1"] * attention_output
        mlp_output = apply_mlp(block, apply_layer_norm(f"{block}.norm2", tokens))
        tokens = tokens + tensors[f"{block}.layer_scale2.lambda1"] * mlp_output
    return apply_layer_norm("layernorm", tokens)[0]
