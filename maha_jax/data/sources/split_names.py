"""Recognise the usual names of splits."""

import re

_SPLIT_PATTERNS = {
    "train": "train|training|trn|fit",
    "calibration": "val|valid|validate|validation|dev|calib|calibration",
    "test": "test|testing|tst|eval|evaluation|holdout",
}
_FILLER_PATTERN = r"(set|sets|data|dataset|images|image|imgs|img|photos|pics|files|split|folder|dir|seg|\d+)"


def tokenize_name(name: str) -> list[str]:
    """Return the lower-case words of `name`: the same for `TrainSet2`, `train_set_2` and `train set (2)`."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+", name)]


def parse_split_name(name: str) -> str | None:
    """Return the split that `name` unambiguously means, as `Training`, `valset` and `seg_test` do; or None."""
    text = "".join(tokenize_name(name))
    for split_name, pattern in _SPLIT_PATTERNS.items():
        if re.fullmatch(f"{_FILLER_PATTERN}*({pattern}){_FILLER_PATTERN}*", text):
            return split_name
    return None


def guess_split_name(name: str) -> str | None:
    """Return the split that `name` or one of its words means: "train" for `flowers_train`, but also `freight_train`."""
    return next(filter(None, map(parse_split_name, [name, *tokenize_name(name)])), None)
