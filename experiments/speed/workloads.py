"""The table of benchmark workloads, with the parameters and the implementations of each."""

from typing import NamedTuple

TORCH_FLOAT32 = "torch_float32"
TORCH_BFLOAT16_CHANNELS_LAST = "torch_bfloat16_channels_last"
TORCH_BFLOAT16_COMPILED = "torch_bfloat16_channels_last_compiled"
TORCH_CHANNELS_LAST = ("torch_float32_channels_last", TORCH_BFLOAT16_CHANNELS_LAST)
TORCH_EAGER = (TORCH_FLOAT32, *TORCH_CHANNELS_LAST)
TORCH_COMPILED = ("torch_float32_channels_last_compiled", TORCH_BFLOAT16_COMPILED)
FOLDER_MODEL_IMPLEMENTATIONS = ("ours", "ours_int8", TORCH_FLOAT32, "torch_int8", "torch_bfloat16")

# The key of a parameter under "sizes" in a results file, where it differs from the parameter's name.
_STORED_KEYS = {
    "batch_size": "batch",
    "batch_sizes": "batches",
    "class_count": "classes",
    "epoch_count": "epochs",
    "exit_status": "status",
    "feature_dim": "dim",
    "image_count": "images",
    "image_size": "size",
    "matrix_size": "side",
    "memory_limit_mb": "cap_mb",
    "query_count": "queries",
    "train_count": "train",
}
_TUNING_SIZES = {"train_count": 50_000, "query_count": 1000, "feature_dim": 512, "class_count": 10}
_TINY_LIMITS = {
    "test_count": 128,
    "matrix_size": 64,
    "width": 8,  # no lower: at width 2, PyTorch 2.13's channels-last training corrupts its heap on Zen 3
    "batch_size": 16,
    "train_count": 256,
    "query_count": 128,
    "feature_dim": 16,
    "image_count": 60,
    "epoch_count": 1,
}


class Workload(NamedTuple):
    """One operation at one size, and the implementations to time on it."""

    operation: str  # `prepare_<operation>` in ours.py or peers.py sets up an implementation
    parameters: dict  # keyword arguments of that function
    # Names that start with "ours" are in ours.py. The first is the reference.
    implementations: tuple[str, ...] = ("ours",)


def _make_network_workload(operation, implementations, width, batch_size=128, image_size=32, class_count=10):
    parameters = {"width": width, "batch_size": batch_size, "image_size": image_size, "class_count": class_count}
    return Workload(operation, parameters, implementations)


def _make_detector_workload(operation, peer, query_count, feature_dim=512, class_count=10):
    parameters = {
        "train_count": 50_000,
        "query_count": query_count,
        "feature_dim": feature_dim,
        "class_count": class_count,
    }
    return Workload(operation, parameters, ("ours", peer))


def _make_predict_workload(image_count, width, height):
    parameters = {"image_count": image_count, "width": width, "height": height}
    return Workload("predict_command", parameters, FOLDER_MODEL_IMPLEMENTATIONS)


def _make_evaluation_workload(query_count, detectors, report):
    parameters = {
        "train_count": 50_000,
        "query_count": query_count,
        "feature_dim": 512,
        "class_count": 10,
        "detectors": detectors,
        "report": report,
    }
    return Workload("evaluate_command", parameters)


GENERAL_WORKLOADS = {
    "matmul": Workload(
        "matmul", {"matrix_size": 2048}, ("ours_float32", "ours_bfloat16", TORCH_FLOAT32, "torch_bfloat16")
    ),
    "train_width64": _make_network_workload(
        "train", ("ours", "ours_alpha0", "ours_bfloat16", *TORCH_EAGER, *TORCH_COMPILED), width=64
    ),
    "train_width16": _make_network_workload("train", ("ours", "ours_alpha0", *TORCH_EAGER, *TORCH_COMPILED), width=16),
    "loss_width64": _make_network_workload("loss", ("ours",), width=64),
    "loss_width16": _make_network_workload("loss", ("ours",), width=16),
    "features_width64": _make_network_workload("features", ("ours", *TORCH_EAGER, TORCH_BFLOAT16_COMPILED), width=64),
    "features_width16": _make_network_workload("features", ("ours", *TORCH_EAGER), width=16),
    "rmd": _make_detector_workload("rmd", "pytorch_ood", query_count=100_000),
    "knn": _make_detector_workload("knn", "faiss", query_count=10_000),
    "six_detectors": _make_evaluation_workload(30_000, "rmd,msp,energy,knn,vim,md", report=False),
    "sixteen_detectors_and_report": _make_evaluation_workload(70_000, "all", report=True),
    "tuning": Workload("tuning", _TUNING_SIZES, ("ours", "pytorch_ood", "pytorch_ood_fitted_once")),
    "tuned_evaluate": Workload(
        "tuned_evaluate_command", _TUNING_SIZES | {"test_count": 10_000}, ("ours", "ours_untuned")
    ),
    "help": Workload("main_command", {"flags": ["--help"], "exit_status": 0}),
    "config_error": Workload("main_command", {"flags": ["--config=cifar10", "--config.epochs=0"], "exit_status": 1}),
    "digits_job": Workload("main_command", {"flags": ["--config=digits"], "exit_status": 0}),
    "onnx_1": Workload("onnx_image", {}, FOLDER_MODEL_IMPLEMENTATIONS),
    "predictor_calls": Workload("predictor_calls", {"batch_sizes": [1, 3, 7, 2, 13, 5]}, FOLDER_MODEL_IMPLEMENTATIONS),
    "predict_1": _make_predict_workload(1, width=500, height=375),
    "predict_300": _make_predict_workload(300, width=4000, height=3000),
    "predict_2000": _make_predict_workload(2000, width=4000, height=3000),
    "fit_300": Workload("fit_command", {"image_count": 300, "class_count": 10}, ("ours", TORCH_FLOAT32)),
    # Sizes that were not used for tuning.
    "train_batch32": _make_network_workload("train", ("ours", *TORCH_CHANNELS_LAST), width=32, batch_size=32),
    "train_batch512": _make_network_workload("train", ("ours", *TORCH_CHANNELS_LAST), width=32, batch_size=512),
    "train_64_pixels": _make_network_workload(
        "train", ("ours", *TORCH_CHANNELS_LAST), width=32, batch_size=64, image_size=64
    ),
    "train_100_classes": _make_network_workload("train", ("ours", *TORCH_CHANNELS_LAST), width=32, class_count=100),
    "rmd_100_classes": _make_detector_workload("rmd", "pytorch_ood", query_count=10_000, class_count=100),
    "rmd_2048_features": _make_detector_workload("rmd", "pytorch_ood", query_count=10_000, feature_dim=2048),
    "knn_2048_features": _make_detector_workload("knn", "faiss", query_count=2_000, feature_dim=2048),
    # Datasets larger than memory.
    "rmd_streamed": Workload("rmd_streamed", {"train_count": 1_280_000, "feature_dim": 2048, "class_count": 1000}),
    "job_50000": Workload("streamed_job", {"train_count": 50_000, "image_size": 32, "width": 8}),
    "job_200000": Workload("streamed_job", {"train_count": 200_000, "image_size": 32, "width": 8}),
    "job_500000": Workload("streamed_job", {"train_count": 500_000, "image_size": 32, "width": 8}),
    "job_capped": Workload(
        "streamed_job", {"train_count": 24_000, "image_size": 224, "width": 1, "memory_limit_mb": 3000}
    ),
    # The step's batch_size is limited by the CPU, so these two overstate the fraction of a step spent in the loss.
    "train_imagenet": _make_network_workload(
        "train_imagenet", ("ours",), width=64, batch_size=32, image_size=224, class_count=1000
    ),
    # The loss has 8 × width = 2048 features.
    "loss_imagenet": _make_network_workload(
        "loss", ("ours",), width=256, batch_size=256, image_size=224, class_count=1000
    ),
}
ACCELERATOR_WORKLOADS = {
    # On an accelerator, "ours" trains in bfloat16.
    "train_accelerator": _make_network_workload(
        "train", ("ours", TORCH_BFLOAT16_COMPILED, TORCH_BFLOAT16_CHANNELS_LAST, TORCH_FLOAT32), width=64
    ),
    "cifar10_job": Workload(
        "cifar10_job", {"train_count": 50_000, "query_count": 10_000, "epoch_count": 100, "width": 64}
    ),
}
WORKLOADS = GENERAL_WORKLOADS | ACCELERATOR_WORKLOADS


def shrink_workload(workload):
    """Returns `workload` at a smoke-test size, without the compiled PyTorch variants, which take minutes to compile."""
    parameters = {
        name: min(value, _TINY_LIMITS[name]) if name in _TINY_LIMITS else value
        for name, value in workload.parameters.items()
    }
    implementations = tuple(name for name in workload.implementations if name not in TORCH_COMPILED)
    return Workload(workload.operation, parameters, implementations)


def serialize_parameters(workload):
    """Returns the parameters of `workload` under the keys that results files use."""
    return {_STORED_KEYS.get(name, name): value for name, value in workload.parameters.items()}


def count_flops(workload):
    """Returns the floating-point operations of one repetition by the textbook algorithm, or None if not modelled."""
    parameters = workload.parameters
    match workload.operation:
        case "matmul":
            return 2 * parameters["matrix_size"] ** 3
        case "features":
            return _count_resnet18_flops(parameters)
        case "train":
            return 3 * _count_resnet18_flops(parameters)  # the backward pass costs two forward passes
        case "rmd":
            product_count = 2 * parameters["train_count"] + (parameters["class_count"] + 1) * parameters["query_count"]
            return 2 * parameters["feature_dim"] ** 2 * product_count
        case "knn":
            return 2 * parameters["feature_dim"] * parameters["train_count"] * parameters["query_count"]
    return None


def _count_resnet18_flops(parameters):
    """Returns the floating-point operations of the forward pass on one batch."""
    width = parameters["width"]
    # In units of a first-stage 3×3 convolution: 13 of equal cost, 3 strided ones at 1/2, and 3 shortcuts at 1/18.
    block_flops_per_pixel = 18 * width**2 * (13 + 3 / 2 + 3 / 18)
    stem_flops_per_pixel = 54 * width
    return (block_flops_per_pixel + stem_flops_per_pixel) * parameters["image_size"] ** 2 * parameters["batch_size"]
