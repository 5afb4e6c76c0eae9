"""Measure how well a model's ONNX exports agree with its predictor, on photos of known and unknown classes.

  python experiments/check_export.py NAME MODEL TRAINING_IMAGES TEST_DIRECTORY --output=FILE.json

TEST_DIRECTORY has a subdirectory for each class. A class that MODEL lacks is unknown. The int8 export is calibrated on
TRAINING_IMAGES. The results are added to the output file under NAME.
"""

import argparse
import io
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import maha_jax
from maha_jax.base.files import read_json, write_json
from maha_jax.data.decoding import convert_to_rgb, load_file

sys.path.append(str(Path(__file__).absolute().parents[1] / "tests"))
from onnx_runtimes import RUNTIME_NAMES, load_onnx_function

SCALE_FACTORS = (1, 1, 2, 6)  # so that the graph resizes photos of several sizes
VARIANTS = [f"{runtime_name}_{precision}" for precision in ("float32", "int8") for runtime_name in RUNTIME_NAMES]


def encode_scaled_jpeg(path, scale_factor):
    """Returns the image at `path`, enlarged by `scale_factor`, as JPEG bytes."""
    image = Image.open(path).convert("RGB")
    buffer = io.BytesIO()
    image.resize([side * scale_factor for side in image.size]).save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


def predict_with_onnx(run_model, predictor, jpegs):
    """Returns the labels, scores and decisions [n] of an export, for images decoded as in examples/serve_onnx.py."""
    rows = []
    for jpeg in jpegs:
        with load_file(jpeg, predictor.model.preprocessing.draft_size) as image:
            rows.append(run_model(np.asarray(convert_to_rgb(image, None))[None]))
    labels, scores, accepted = (np.hstack([row[name] for row in rows]) for name in ("label", "score", "accepted"))
    return np.array(predictor.class_names)[labels], scores, accepted


def compute_metrics(labels, scores, accepted, expected, true_labels, is_known):
    """Returns the agreement with the predictor's `expected` outputs, and the open-set metrics."""
    metrics = {
        "same_label": np.mean(labels == expected.label),
        "same_label_known": np.mean((labels == expected.label)[is_known]),
        "same_decision": np.mean(accepted == expected.accepted),
        "accuracy": np.mean((labels == true_labels)[is_known]),
        "reject_rate": 1 - accepted[is_known].mean(),
        "unknown_accepted": accepted[~is_known].mean(),
        "auroc": maha_jax.ood_metrics(scores[is_known], scores[~is_known])["auroc"],
    }
    return {name: round(float(value), 4) for name, value in metrics.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("model")
    parser.add_argument("training_images")
    parser.add_argument("test_directory", type=Path)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--output", type=Path, required=True)
    flags = parser.parse_args()

    predictor = maha_jax.load_predictor(flags.model)
    paths = sorted(flags.test_directory.glob("*/*"))
    true_labels = np.array([path.parent.name for path in paths])
    is_known = np.isin(true_labels, predictor.class_names)
    jpegs = list(map(encode_scaled_jpeg, paths, itertools.cycle(SCALE_FACTORS)))
    expected = predictor(jpegs)
    references = (expected, true_labels, is_known)
    results = {
        "architecture": predictor.model.network.backbone.architecture,
        "known_photos": int(is_known.sum()),
        "unknown_photos": int(np.sum(~is_known)),
        "predictor": compute_metrics(expected.label, expected.score, expected.accepted, *references),
    }
    with tempfile.TemporaryDirectory() as directory:
        for precision, calibration_images in (("float32", None), ("int8", flags.training_images)):
            onnx_path = Path(directory, "model.onnx")
            predictor.export(onnx_path, precision, calibration_images)
            results[f"{precision}_bytes"] = onnx_path.stat().st_size
            for runtime_name in RUNTIME_NAMES:
                if (variant := f"{runtime_name}_{precision}") in flags.variants:
                    run_model = load_onnx_function(runtime_name, onnx_path.read_bytes())
                    results[variant] = compute_metrics(*predict_with_onnx(run_model, predictor, jpegs), *references)
    write_json(flags.output, (read_json(flags.output) if flags.output.exists() else {}) | {flags.name: results})


if __name__ == "__main__":
    main()
