"""Classify images with an exported ONNX model, without JAX.

    pip install onnxruntime pillow pillow-heif tifffile imagecodecs
    python serve_onnx.py model.onnx IMAGE...

Outside the repository, copy maha_jax/data/decoding.py into this file's directory. It is the decoder that training used.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it on import
sys.path.append(str(Path(__file__).resolve().parent.parent / "maha_jax" / "data"))
import onnxruntime
from decoding import convert_to_rgb, load_file

model_path, *image_paths = sys.argv[1:]
session = onnxruntime.InferenceSession(model_path)
metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
for path in image_paths:
    try:
        with load_file(Path(path), metadata.get("draft_size")) as image:
            pixels = np.asarray(convert_to_rgb(image, metadata.get("levels")))
    except Exception as error:  # decoders raise many exception types on corrupt files
        print(path, "", f"error: {error}", sep="\t")
        continue
    labels, accepted = session.run(["label", "accepted"], {"image": pixels[None]})
    print(path, metadata["class_names"][labels[0]], "accepted" if accepted[0] else "rejected", sep="\t")
