"""Sets with covariate shift: labelled images of the training classes, from another distribution."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from maha_jax.base.errors import InputError
from maha_jax.data.image_set import ImageSet
from maha_jax.data.loading import load_source
from maha_jax.data.notes import make_notes
from maha_jax.data.outliers import name_outlier_sets
from maha_jax.data.predefined_splits import match_training_classes
from maha_jax.data.records import ReadOptions, Source

SHIFTED_PREFIX = "shifted/"  # of the set names; no outlier set's name has a slash


def name_shifted_sets(sources: Sequence[Source]) -> dict[str, Source]:
    """Return `sources` by their unique set names, which start with `SHIFTED_PREFIX`."""
    named_sources = name_outlier_sets({"shifted": list(sources)})
    return {SHIFTED_PREFIX + name: source for name, (_, source) in named_sources.items()}


def load_shifted_sets(
    sources: Sequence[Source], options: ReadOptions, train_set: ImageSet, source_class_names: tuple[str, ...]
) -> dict[str, ImageSet]:
    """Load `sources` by set name, labelled as `train_set` is. `match_classes` describes `source_class_names`.

    Raises:
      InputError: if a source cannot be loaded, or has no labelled image of a training class that did not train.
    """
    class_names = train_set.class_names

    def load_shifted_set(source: Source) -> ImageSet:
        # The sets share one limit, since a corruption benchmark has dozens.
        image_set = load_source(source, options._replace(memory_limit=options.memory_limit / len(sources)), "test")
        image_set = match_training_classes(image_set, class_names, source_class_names, str(source))
        leaked_mask = np.isin(image_set.content_hashes, train_set.content_hashes)
        keep_mask = (image_set.labels < len(class_names)) & ~leaked_mask
        if not keep_mask.any():
            raise InputError(f"data.shifted: {source} has only training images. Give images that did not train.")
        return replace(image_set.take(keep_mask), class_names=class_names).add_notes(
            *make_notes("Classes that the training set lacks, excluded", image_set.class_names[len(class_names) :]),
            *make_notes("Training images, excluded", image_set.get_display_names()[leaked_mask]),
        )

    return {name: load_shifted_set(source) for name, source in name_shifted_sets(sources).items()}
