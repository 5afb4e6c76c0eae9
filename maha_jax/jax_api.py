"""The public names that need JAX. `maha_jax` imports this module when one of them is first used."""

# ruff: noqa: F401
import types

from maha_jax.fit import fit_predictor
from maha_jax.ood.calibration import Abstainer, calibrate
from maha_jax.ood.detectors import Detector, fit_detector, table
from maha_jax.ood.detectors.table import DetectorSpec
from maha_jax.ood.gaussians import Gaussians, init_gaussians
from maha_jax.ood.loss import mahalanobis_loss
from maha_jax.ood.metrics import ood_intervals, ood_metrics, risk_coverage
from maha_jax.training.objectives import Objective

DETECTORS = types.MappingProxyType(table.DETECTORS)  # read-only, since no run would record an added row
