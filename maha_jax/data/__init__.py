"""Image data, from the text that names a source to the splits of an experiment.

`splits.load_splits` runs three steps, each a subpackage:

1. `sources`: list a source's `Records`, without decoding an image.
2. `scan`: decode the records once, into an `ImageSet`.
3. `assignment`: group dependent images, and assign the groups to splits.
"""
