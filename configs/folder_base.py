"""folder.py with DINOv2-B, which needs four times the computation. Meant for a GPU; its quality is not measured.

python -m maha_jax.main --config=configs/folder_base.py --config.data.train=photos/
"""

from ml_collections import ConfigDict

from maha_jax.config import load_config


def get_config() -> ConfigDict:
    overrides = {
        "model.architecture": "vit_base",
        "model.pretrained": "facebook/dinov2-base",
    }
    return load_config("folder", overrides)
