"""Feature extraction, cross-validation and evaluation: from a network or its saved features to results."""
