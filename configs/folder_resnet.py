"""folder.py with an ImageNet ResNet-50, whose last stage trains with SGD. It rejects unknown classes far less well.

python -m maha_jax.main --config=configs/folder_resnet.py --config.data.train=photos/
"""

from ml_collections import ConfigDict

from maha_jax.config import load_config


def get_config() -> ConfigDict:
    overrides = {
        "epochs": 8,
        "min_steps": 0,
        "batch_size": 32,
        "model.architecture": "resnet50",
        "model.pretrained": "timm/resnet50.a1_in1k",
        "model.refit_ridge": 0,
        "loss.cosine_scale": 0,
        "optimizer.kind": "sgd",
        "optimizer.learning_rate": 0.01,
        "optimizer.head_rate": 1,
        "optimizer.weight_decay": 1e-4,
        "eval.md++.ridge": 0.1,  # with fewer images than features, scores would otherwise reach 1e9
        "eval.fixed": "",
        "predict.detector": "md++",
    }
    return load_config("folder", overrides)
