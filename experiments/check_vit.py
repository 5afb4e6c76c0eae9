"""Compare the transformer's features, from both checkpoint formats, with Hugging Face's implementation on real photos.

pip install torch transformers && python experiments/check_vit.py PHOTOS > experiments/results/check_vit.json
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers

from maha_jax.config import settings_of
from maha_jax.data.pixels import decode_image
from maha_jax.models.inference import extract_image_features
from maha_jax.training.state import build_inference_network, create_initial_state

CHECKPOINTS = ("facebook/dinov2-small", "timm/vit_small_patch14_dinov2.lvd142m")
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
CLASS_COUNT = 2  # arbitrary: the head is not used


@torch.inference_mode()
def compute_reference_features(reference_model, pixels):
    """Returns Hugging Face's L2-normalised features [n, d] for uint8 `pixels` [n, size, size, 3]."""
    normalized_pixels = (pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD
    features = reference_model(torch.tensor(normalized_pixels).float().permute(0, 3, 1, 2)).pooler_output
    return torch.nn.functional.normalize(features).numpy()


def main():
    paths = sorted(Path(sys.argv[1]).rglob("*.jpg"))[::12]
    reference_model = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    max_differences = {}
    for checkpoint in CHECKPOINTS:
        settings = settings_of(
            "folder", {"data.train": ".", "model.pretrained": checkpoint}
        ).resolve_paths_and_preprocessing()
        pixels = np.stack([decode_image(path, settings.data.preprocessing) for path in paths])
        network = build_inference_network(
            settings.train, create_initial_state(settings.train, CLASS_COUNT), CLASS_COUNT
        )
        differences = extract_image_features(network, pixels) - compute_reference_features(reference_model, pixels)
        max_differences[checkpoint] = float(np.abs(differences).max())
    results = {"transformers": transformers.__version__, "photos": len(paths), "largest_difference": max_differences}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
