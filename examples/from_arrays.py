"""Build and evaluate a predictor from arrays, one stage at a time.

`maha_jax.fit_predictor` runs the same stages, from the settings to the calibration, in one call.
"""

from sklearn.datasets import load_digits

from maha_jax import Predictor
from maha_jax.classifier.fitting import fit_and_calibrate
from maha_jax.config import settings_of
from maha_jax.data.splits import splits_of
from maha_jax.evaluation.outputs import extract_sets
from maha_jax.evaluation.scoring import evaluate
from maha_jax.training.loop import train

digits = load_digits()
images = (digits.images * 255 / 16).round().astype("uint8")
is_known_class = digits.target < 6

overrides = {"model.architecture": "resnet10", "epochs": 4, "data.test": "", "eval.detectors": "rmd"}
settings = settings_of("digits", overrides)
splits = splits_of(images[is_known_class], digits.target[is_known_class], None, settings.data)
network = train(settings.train, splits)
outputs = extract_sets(network, splits)
predictor = Predictor(fit_and_calibrate(settings.predict, network, splits, outputs))
results = evaluate(settings.eval, outputs).results

print(f"AUROC {results['detectors']['rmd']['near']['auroc']:.3f}")
print(f"Accept rate on unknown classes: {predictor(images[~is_known_class]).accepted.mean():.0%}")
