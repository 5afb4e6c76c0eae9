"""Training and prediction as in configs/folder.py, as a plain PyTorch script.

  python -m speed.torch_folder {fit,predict} DIRECTORY [torch_float32 | torch_bfloat16 | torch_int8]

DIRECTORY holds weights.pt and photos/. The weights are random, which does not affect the run time.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FEATURE_DIM = 384
PATCH_COUNT = 256
SAMPLED_PATCH_COUNT = 64  # per training image
FROZEN_BLOCK_COUNT = 8
TRAIN_BATCH_SIZE = 16
INFERENCE_BATCH_SIZE = 4
STEP_COUNTS = (80, 80, 80, 120)  # three folds, then the deployed network


class Transformer(nn.Module):
    """DINOv2-S, built on PyTorch's fused encoder layer. It has no layer scale, which can only favour the peer."""

    def __init__(self):
        super().__init__()
        self.patch_embedding = nn.Conv2d(3, FEATURE_DIM, 14, 14)
        self.norm = nn.LayerNorm(FEATURE_DIM)
        self.position_embedding = nn.Parameter(torch.zeros(1 + PATCH_COUNT, FEATURE_DIM))
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(FEATURE_DIM, 6, 1536, **options) for _ in range(12)))

    def apply_frozen_blocks(self, images):
        """Maps uint8 images [n, 224, 224, 3] to tokens [n, 1 + PATCH_COUNT, FEATURE_DIM]."""
        patch_tokens = self.patch_embedding((images.permute(0, 3, 1, 2) / 255 - 0.45) / 0.22).flatten(2).mT
        tokens = functional.pad(patch_tokens, (0, 0, 1, 0))  # prepends a class token of zeros
        return self.blocks[:FROZEN_BLOCK_COUNT](tokens + self.position_embedding)

    def apply_trainable_blocks(self, tokens):
        """Maps tokens [n, t, FEATURE_DIM] to L2-normalised features [n, FEATURE_DIM]."""
        class_tokens = self.blocks[FROZEN_BLOCK_COUNT:](tokens)[:, 0]
        return functional.normalize(self.norm(class_tokens))

    def forward(self, images):
        return self.apply_trainable_blocks(self.apply_frozen_blocks(images))


class UnfusedBlock(nn.Module):
    """An encoder layer whose products are all plain `nn.Linear` modules, which dynamic quantisation requires."""

    def __init__(self, layer):
        super().__init__()
        self.norm1, self.norm2 = layer.norm1, layer.norm2
        self.mlp = nn.Sequential(layer.linear1, nn.GELU(), layer.linear2)
        attention = layer.self_attn
        with torch.device("meta"):
            self.qkv, self.out = nn.Linear(FEATURE_DIM, 3 * FEATURE_DIM), nn.Linear(FEATURE_DIM, FEATURE_DIM)
        self.qkv.weight, self.qkv.bias = attention.in_proj_weight, attention.in_proj_bias
        self.out.weight, self.out.bias = attention.out_proj.weight, attention.out_proj.bias

    def forward(self, x):
        queries, keys, values = self.qkv(self.norm1(x)).unflatten(2, (3, 6, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


def convert_precision(network, implementation):
    """Returns `network` as a function with float32 features that computes in the type that `implementation` names."""
    if "int8" in implementation:
        network.blocks = nn.Sequential(*map(UnfusedBlock, network.blocks))
        return torch.ao.quantization.quantize_dynamic(network, {nn.Linear}, inplace=True)
    if "bfloat16" in implementation:
        network.bfloat16().patch_embedding.register_forward_pre_hook(lambda module, inputs: inputs[0].bfloat16())
        return lambda images: network(images).float()
    return network


def _decode_photo(path):
    image = Image.open(path)
    image.draft(None, (336, 336))
    return np.array(image.convert("RGB").resize((224, 224), Image.Resampling.BICUBIC))


def _decode_batch(paths):
    return torch.as_tensor(np.stack([_decode_photo(path) for path in paths]))


def _load_inputs(directory):
    """Returns the network, the photos' paths, and a loader of their pixels."""
    with torch.device("meta"):
        network = Transformer()
    network.load_state_dict(torch.load(directory / "weights.pt", DEVICE, weights_only=True, mmap=True), assign=True)
    paths = sorted((directory / "photos").rglob("*.jpg"))
    worker_count = 1 if len(paths) > INFERENCE_BATCH_SIZE else 0
    loader = torch.utils.data.DataLoader(
        paths, INFERENCE_BATCH_SIZE, collate_fn=_decode_batch, num_workers=worker_count
    )
    return network.eval(), paths, loader


@torch.inference_mode()
def predict_photos(directory, implementation="torch_float32"):
    """Writes to out.csv each photo's Mahalanobis distance to the nearest of two class means."""
    network, paths, loader = _load_inputs(directory)
    network = convert_precision(network, implementation)
    whitening = torch.randn(FEATURE_DIM, FEATURE_DIM, device=DEVICE)
    means = torch.randn(2, FEATURE_DIM, device=DEVICE)
    scores = torch.cat([torch.cdist(network(batch.to(DEVICE)) @ whitening, means).amin(1) for batch in loader])
    lines = [f"{path},{score}\n" for path, score in zip(paths, scores.tolist(), strict=True)]
    (directory / "out.csv").write_text("".join(lines))


def fit_model(directory):
    """Runs the training steps and feature passes of `fit_predictor`, and writes model.pt.

    It omits the clustering, the guard, and the reinitialisation of the network between folds.
    """
    network, paths, loader = _load_inputs(directory)
    _, class_indices = np.unique([path.parent.name for path in paths], return_inverse=True)
    labels = torch.as_tensor(class_indices, device=DEVICE)
    with torch.no_grad():
        tokens = torch.cat([network.apply_frozen_blocks(batch.to(DEVICE)).half() for batch in loader])
    head = torch.randn(int(labels.max()) + 1, FEATURE_DIM, device=DEVICE, requires_grad=True)
    trainable_parameters = [head, *network.blocks[FROZEN_BLOCK_COUNT:].parameters(), *network.norm.parameters()]
    optimizer = torch.optim.Adam(trainable_parameters, 1.5e-4, fused=True)
    for step_count in STEP_COUNTS:
        network.train()
        for image_indices in torch.randint(len(paths), (step_count, TRAIN_BATCH_SIZE), device=DEVICE):
            patch_indices = torch.rand(TRAIN_BATCH_SIZE, PATCH_COUNT, device=DEVICE).argsort()[:, :SAMPLED_PATCH_COUNT]
            token_indices = functional.pad(1 + patch_indices, (1, 0))  # always includes the class token, at index 0
            features = network.apply_trainable_blocks(tokens[image_indices[:, None], token_indices].float())
            logits = 15 * features @ functional.normalize(head).T
            functional.cross_entropy(logits, labels[image_indices]).backward()
            optimizer.step()
            optimizer.zero_grad()
        network.eval()
        with torch.no_grad():
            chunks = tokens.split(INFERENCE_BATCH_SIZE)
            features = torch.cat([network.apply_trainable_blocks(chunk.float()) for chunk in chunks])
            eigendecomposition = torch.linalg.eigh(features.T.cov())
    torch.save([network.state_dict(), *eigendecomposition], directory / "model.pt")


SUBCOMMANDS = {"fit": fit_model, "predict": predict_photos}

if __name__ == "__main__":
    SUBCOMMANDS[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
