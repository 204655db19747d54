"""The rivals of `fit`: a plain script of transformers and scikit-learn, with one of two models."""

import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

MODELS = {"dinov2-small": "facebook/dinov2-small", "siglip2": "google/siglip2-base-patch16-224"}
_BATCH = 16

Embed = Callable[[Sequence[str]], np.ndarray]


def load(rival: str, precision: str = "fp32") -> Embed:
    """Load a model with its own processor, and return the function that embeds image files."""
    import torch
    import transformers

    processor = transformers.AutoImageProcessor.from_pretrained(MODELS[rival])
    model = transformers.AutoModel.from_pretrained(MODELS[rival])
    model = getattr(model, "vision_model", model)
    if precision == "bf16":  # That only saves the benchmark's time: the script is timed in fp32.
        from univ_ray.models.bf16 import pack_for_bf16

        model = pack_for_bf16(model)

    def embed(files: Sequence[str]) -> np.ndarray:
        inputs = processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")
        with torch.no_grad(), torch.autocast("cpu", enabled=precision == "bf16"):
            return model(**inputs).pooler_output.float().numpy()

    return embed


def measure_speed(rival: str, files: Sequence[str]) -> tuple[float, float]:
    """Return the seconds to start, and for an image in fp32. Call it in a new process."""
    started = time.perf_counter()
    import sklearn.linear_model  # noqa: F401

    embed = load(rival)
    embed(files[:1])
    ready = time.perf_counter()
    embed(files[:_BATCH])
    return ready - started, (time.perf_counter() - ready) / _BATCH


def extract(embed: Callable[[], Embed], files: Sequence[str], store: Path) -> np.ndarray:
    """Return the files' features. Each batch is added to `store`, and is never computed again."""
    known = dict(zip(*np.load(store).values(), strict=True)) if store.exists() else {}
    missing = [file for file in files if file not in known]
    for start in range(0, len(missing), _BATCH):
        batch = missing[start : start + _BATCH]
        known |= zip(batch, embed()(batch), strict=True)
        unfinished = store.with_suffix(".partial.npz")
        np.savez(unfinished, list(known), list(known.values()))
        unfinished.replace(store)
    return np.stack([known[file] for file in files])


def classify(
    train: np.ndarray, labels: Sequence[str], fresh: np.ndarray, per_class: bool = False
) -> np.ndarray:
    """Fit a cross-validated logistic regression on centred features of unit length, and predict.

    With `per_class`, it aims at the mean of the classes' recalls.
    """
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import Normalizer, StandardScaler

    regression = LogisticRegressionCV(Cs=np.logspace(0, 4, 5), max_iter=500, scoring="accuracy")
    if per_class:
        regression.set_params(class_weight="balanced", scoring="balanced_accuracy")
    pipeline = make_pipeline(StandardScaler(with_std=False), Normalizer(), regression)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return pipeline.fit(train, labels).predict(fresh)
