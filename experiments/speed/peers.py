"""The benchmark operations in PyTorch, faiss and pytorch-ood, with the data on the device.

Each `prepare_<operation>` has the same arguments and result as its counterpart in ours.py.
"""

import os
import subprocess
import sys

import torch
from torch import nn
from torch.nn import functional

from speed.synthetic_data import generate_features, generate_images, write_identical_photos, write_labelled_photos
from speed.torch_folder import DEVICE, Transformer, convert_precision

torch.backends.cudnn.benchmark = True
torch.set_float32_matmul_precision("high")


def _synchronize_device():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _make_conv_bn(input_channels, output_channels, kernel_size, stride):
    convolution = nn.Conv2d(input_channels, output_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels))


class ResidualBlock(nn.Module):
    """ResNet's basic block. It halves the resolution where it doubles the channels."""

    def __init__(self, input_channels, output_channels):
        super().__init__()
        stride = output_channels // input_channels
        self.body = nn.Sequential(
            _make_conv_bn(input_channels, output_channels, 3, stride),
            nn.ReLU(inplace=True),
            _make_conv_bn(output_channels, output_channels, 3, 1),
        )
        self.shortcut = _make_conv_bn(input_channels, output_channels, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu_()


def _build_resnet18(implementation, width):
    """Returns the module, and a function from uint8 images [n, height, width, 3] to float32 features.

    The name `implementation` selects the memory format, the precision, and whether the function is compiled.
    """
    channels = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    backbone = nn.Sequential(
        _make_conv_bn(3, width, 3, 1),
        nn.ReLU(inplace=True),
        *map(ResidualBlock, channels, channels[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )
    memory_format = torch.channels_last if "channels_last" in implementation else torch.contiguous_format
    backbone.to(DEVICE, memory_format=memory_format)

    def apply_backbone(images):
        x = (images.permute(0, 3, 1, 2).contiguous(memory_format=memory_format) / 255 - 0.5) / 0.25
        with torch.autocast(DEVICE, torch.bfloat16, enabled="bfloat16" in implementation):
            return backbone(x).float()

    if "compiled" in implementation:
        return backbone, torch.compile(apply_backbone, mode="reduce-overhead" if DEVICE == "cuda" else None)
    return backbone, apply_backbone


def _compute_mahalanobis_loss(means, covariance, features, labels):
    """Updates the moving averages `means` and `covariance` in place, and returns the loss.

    It omits the debiasing, the masking of unseen classes and the leave-one-out means, which can only favour the peer.
    """
    with torch.no_grad():
        one_hot_labels = functional.one_hot(labels, len(means)).T.float()
        class_counts = one_hot_labels.sum(1, keepdim=True)
        means += 0.05 * (class_counts > 0) * (one_hot_labels @ features / class_counts.clamp(min=1) - means)
        residuals = features - means[labels]
        batch_covariance = residuals.T @ residuals / len(labels)
        # Ledoit-Wolf shrinkage towards a multiple of the identity.
        feature_dim = len(batch_covariance)
        target = batch_covariance.trace() / feature_dim * torch.eye(feature_dim, device=DEVICE)
        sampling_error = (residuals.square().sum(1).square().mean() - batch_covariance.square().sum()) / len(labels)
        shrinkage = (sampling_error / (batch_covariance - target).square().sum()).clamp(0, 1)
        covariance.lerp_(batch_covariance.lerp(target, shrinkage), 0.05)
        weights = torch.cholesky_solve(means.T, torch.linalg.cholesky_ex(covariance).L)
    return functional.cross_entropy(features @ weights - (means.T * weights).sum(0) / 2, labels)


def prepare_matmul(implementation, directory, matrix_size):
    """Prepares the product of two square matrices, in the dtype that `implementation` names."""
    dtype = getattr(torch, implementation.removeprefix("torch_"))
    matrix = torch.randn(matrix_size, matrix_size, dtype=dtype, device=DEVICE)

    def multiply_matrices():
        torch.matmul(matrix, matrix)
        _synchronize_device()

    return multiply_matrices


def prepare_train(implementation, directory, width, batch_size, image_size, class_count):
    """Prepares training steps with random crops and flips: one step on the CPU, and 50 on an accelerator."""
    backbone, apply_backbone = _build_resnet18(implementation, width)
    feature_dim = 8 * width
    head = nn.Linear(feature_dim, class_count, device=DEVICE)
    parameters = [*backbone.parameters(), *head.parameters()]
    optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=5e-4, nesterov=True, fused=True)
    images, labels = (torch.as_tensor(array, device=DEVICE) for array in generate_images(4096, image_size, class_count))
    padded_images = functional.pad(images, (0, 0, 4, 4, 4, 4))
    pixel_indices = torch.arange(image_size, device=DEVICE)
    means = torch.zeros(class_count, feature_dim, device=DEVICE)
    covariance = torch.eye(feature_dim, device=DEVICE)
    step_count = 1 if DEVICE == "cpu" else 50

    def run_steps():
        for _ in range(step_count):
            image_indices = torch.randint(len(images), (batch_size,), device=DEVICE)
            row_indices, column_indices = torch.randint(9, (2, batch_size, 1), device=DEVICE) + pixel_indices
            is_unflipped = torch.rand(batch_size, 1, device=DEVICE) < 0.5
            column_indices = torch.where(is_unflipped, column_indices, column_indices.flip(1))
            crops = padded_images[image_indices[:, None, None], row_indices[:, :, None], column_indices[:, None, :]]
            features = apply_backbone(crops)
            cross_entropy = functional.cross_entropy(head(features), labels[image_indices])
            mahalanobis_term = _compute_mahalanobis_loss(means, covariance, features, labels[image_indices])
            ((cross_entropy + mahalanobis_term) / 2).backward()
            optimizer.step()
            optimizer.zero_grad()
        _synchronize_device()
        return step_count

    return run_steps


def prepare_features(implementation, directory, width, batch_size, image_size, class_count):
    """Prepares feature extraction, on one batch on the CPU and on 64 on an accelerator."""
    backbone, apply_backbone = _build_resnet18(implementation, width)
    backbone.eval()
    batch_count = 1 if DEVICE == "cpu" else 64
    host_images, _ = generate_images(batch_count * batch_size, image_size, class_count)
    images = torch.as_tensor(host_images, device=DEVICE)

    @torch.inference_mode()
    def extract_batches():
        for chunk in images.split(512):
            apply_backbone(chunk).cpu()
        return batch_count

    return extract_batches


def prepare_rmd(implementation, directory, train_count, query_count, feature_dim, class_count):
    """Prepares fitting and scoring pytorch-ood's RMD."""
    from pytorch_ood.detector import RMD

    train_arrays = generate_features(train_count, feature_dim, class_count, seed=1)
    train_features, train_labels = (torch.as_tensor(array, device=DEVICE) for array in train_arrays)
    host_queries, _ = generate_features(query_count, feature_dim, class_count, seed=2)
    queries = torch.as_tensor(host_queries, device=DEVICE)

    def fit_and_score():
        detector = RMD(None).fit_features(train_features, train_labels)
        # Scoring is faster in chunks that fit in the CPU cache.
        return [detector.predict_features(chunk).cpu() for chunk in queries.split(4096)]

    return fit_and_score


def prepare_knn(implementation, directory, train_count, query_count, feature_dim, class_count):
    """Prepares building and searching an exact faiss index."""
    # The OpenBLAS in faiss's wheel does not recognise recent processors, and then runs 4 times slower.
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
    import faiss

    bank, _ = generate_features(train_count, feature_dim, class_count, seed=1)
    queries, _ = generate_features(query_count, feature_dim, class_count, seed=2)

    def search_neighbors():
        faiss.normalize_L2(bank)
        faiss.normalize_L2(queries)
        index = faiss.IndexFlatL2(feature_dim)
        index.add(bank)
        return index.search(queries, 50)

    return search_neighbors


def prepare_fit_command(implementation, directory, image_count, class_count):
    """Prepares torch_folder.py's fine-tuning on generated photos, in a new process."""
    write_labelled_photos(directory / "photos", image_count, class_count)
    return _prepare_script("fit", directory)


def prepare_predict_command(implementation, directory, image_count, width, height):
    """Prepares torch_folder.py's prediction on JPEGs of `width` × `height` pixels, in a new process."""
    write_identical_photos(directory / "photos", image_count, width, height)
    return _prepare_script("predict", directory, implementation)


def prepare_predictor_calls(implementation, directory, batch_sizes):
    """Prepares one forward pass of the transformer for each of `batch_sizes`."""
    apply_network = torch.inference_mode()(convert_precision(Transformer().to(DEVICE).eval(), implementation))
    host_images, _ = generate_images(max(batch_sizes), 224, 2)
    images = torch.as_tensor(host_images, device=DEVICE)
    return lambda: [apply_network(images[:batch_size]).cpu() for batch_size in batch_sizes]


def prepare_onnx_image(implementation, directory):
    """Prepares one forward pass of the transformer on one image."""
    return prepare_predictor_calls(implementation, directory, [1])


def _prepare_script(subcommand, directory, *arguments):
    torch.save(Transformer().state_dict(), directory / "weights.pt")
    command = [sys.executable, "-m", "speed.torch_folder", subcommand, directory, *arguments]
    return lambda: subprocess.run(command, check=True)
