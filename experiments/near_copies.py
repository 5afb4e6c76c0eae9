"""Measure near-duplicate clustering: its recall on simulated bursts, and the images that it merges in real datasets.

python experiments/near_copies.py PHOTOS [DIRECTORY ...] > experiments/results/near_copies.json
"""

import argparse
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image

from maha_jax.data.assignment.groups import assign_group_ids
from maha_jax.data.assignment.near_duplicates import find_near_duplicates
from maha_jax.data.image_set import compute_content_hashes
from maha_jax.data.pixels import Preprocessing, decode_image
from maha_jax.data.scan.descriptors import compute_descriptors
from maha_jax.data.splits import load_image_set

BURST_COUNT = 60
FRAMES_PER_BURST = 6
CROP_FRACTION = 0.7  # of each side of the photo
PREPROCESSING = Preprocessing(224, "whole")
# The maximum change of a frame, in either direction. "turn" is a rotation in degrees; the others are fractions of the
# side length or of the intensity.
PERTURBATIONS = {
    "shift": {"shift": 0.1},
    "zoom_and_turn": {"zoom": 0.1, "turn": 3},
    "exposure": {"exposure": 0.3},
    "all": {"shift": 0.1, "zoom": 0.1, "turn": 3, "exposure": 0.3},
    "shift_20_percent": {"shift": 0.2},
}


def simulate_frame(photo, perturbation, rng):
    """Returns a randomly perturbed, JPEG-compressed crop of the PIL image `photo`, as uint8 [224, 224, 3]."""

    def sample_change(name, shape=None):
        limit = perturbation.get(name, 0)
        return rng.uniform(-limit, limit, shape)

    photo_size = np.array(photo.size)
    frame_size = photo_size * CROP_FRACTION
    angle = np.radians(sample_change("turn"))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear_map = rotation / (1 + sample_change("zoom"))
    offset = photo_size / 2 + sample_change("shift", 2) * frame_size - linear_map @ frame_size / 2
    coefficients = np.column_stack([linear_map, offset]).ravel()
    gain = 1 + sample_change("exposure")
    output_size = frame_size.astype(int).tolist()
    frame = photo.transform(output_size, Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)
    frame = frame.point(lambda intensity: min(intensity * gain, 255))
    buffer = io.BytesIO()
    frame.save(buffer, "JPEG", quality=int(rng.integers(70, 95)))
    return decode_image(buffer.getvalue(), PREPROCESSING)


def count_recovered_bursts(photos, perturbation):
    """Simulates a burst from each photo, and returns how many of them form exactly one cluster with no other frame."""
    rng = np.random.default_rng(0)
    frames = np.stack([simulate_frame(photo, perturbation, rng) for photo in photos for _ in range(FRAMES_PER_BURST)])
    cluster_ids = find_near_duplicates(compute_content_hashes(frames), compute_descriptors(frames), frames)
    recovered_count = 0
    for burst_cluster_ids in cluster_ids.reshape(-1, FRAMES_PER_BURST):
        cluster_size = np.count_nonzero(cluster_ids == burst_cluster_ids[0])
        if len(set(burst_cluster_ids)) == 1 and cluster_size == FRAMES_PER_BURST:
            recovered_count += 1
    return recovered_count


def list_merged_images(directory):
    """Returns the image count of `directory`, and the paths in each cluster that is not only exact duplicates.

    Only inspection of those images can tell whether a merge is a false positive.
    """
    paths = sorted(directory.glob("**/*.[jp][pn]g"))
    # On its own, a loaded set groups only exact duplicates.
    (image_set,) = assign_group_ids([load_image_set(paths, None, PREPROCESSING, requires_labels=False)])
    clusters = []
    for cluster_id in np.unique(image_set.group_ids):
        row_indices = np.flatnonzero(image_set.group_ids == cluster_id)
        if len(set(image_set.content_hashes[row_indices])) > 1:
            clusters.append(" = ".join(str(paths[index].relative_to(directory)) for index in row_indices))
    return {"images": len(paths), "merged": sorted(clusters)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a directory of JPEG photos, from which bursts are simulated")
    parser.add_argument("directories", nargs="*", type=Path, help="datasets in which to list the merged images")
    flags = parser.parse_args()

    paths = sorted(flags.photos.glob("**/*.jpg"))
    stride = max(len(paths) // BURST_COUNT, 1)
    photos = [Image.open(path).convert("RGB") for path in paths[::stride][:BURST_COUNT]]
    results = {
        "bursts": len(photos),
        "kinds": {
            name: perturbation | {"whole": count_recovered_bursts(photos, perturbation)}
            for name, perturbation in PERTURBATIONS.items()
        },
        "folders": {directory.name: list_merged_images(directory) for directory in flags.directories},
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
