"""Out-of-distribution (OOD) detection on arrays: the loss, detectors, metrics and calibration."""
