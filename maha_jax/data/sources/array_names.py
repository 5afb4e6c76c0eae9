"""Recognise the usual names of image and label arrays, such as `x_train` and `train_labels`."""

from collections.abc import Iterable

from maha_jax.data.sources.split_names import tokenize_name

_IMAGE_WORDS = {"image", "images", "img", "imgs", "x", "data"}
_LABEL_WORDS = {"label", "labels", "y", "target", "targets"}


def is_image_array_name(name: str) -> bool:
    """Return whether `name` is that of an array of images."""
    words = set(tokenize_name(name))
    return bool(words & _IMAGE_WORDS) and not words & _LABEL_WORDS


def get_name_qualifier(name: str) -> str:
    """Return the words of `name` that mean neither images nor labels: "train" for `x_train` and `train_labels`."""
    return "_".join(word for word in tokenize_name(name) if word not in _IMAGE_WORDS | _LABEL_WORDS)


def find_label_array_name(image_name: str, names: Iterable[str]) -> str | None:
    """Return the one of `names` that labels the array `image_name`, or None. Names with "label" take precedence."""
    qualifier = get_name_qualifier(image_name)
    matches = [
        name for name in names if _LABEL_WORDS & set(tokenize_name(name)) and get_name_qualifier(name) == qualifier
    ]
    return min(matches, key=lambda name: ("label" not in name.lower(), len(name), name), default=None)
