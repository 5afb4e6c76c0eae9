"""The deployable model: fitting, prediction, updates and serialization. Imports neither tfds nor Orbax."""
