"""A run's stored model in model format 1."""

from maha_jax.classifier.model import Model


def is_model_format_1(model: Model) -> bool:
    """Return whether `model` lacks the stored examples that an accuracy target needs, so that any request refits it."""
    return model.examples is None
