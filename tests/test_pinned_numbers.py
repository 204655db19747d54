"""Fixed-seed losses and scores of two tiny jobs. A refactoring leaves them as they are.

Change a number only together with the recipe, and raise the `format` of the stage that it affects.
The tolerances allow for another CPU's rounding.
"""

import itertools

import numpy as np
import pytest
from PIL import Image

import univ_ray
from tests.helpers import WEAVES, download, encoded, read_csv, stages, write
from univ_ray.training.stage import Train

ONE_THREAD = {"threads": 1, "gpu": False}
LOSS_TOLERANCE = 2e-3  # relative
SCORE_TOLERANCE = 1.5  # points: one of the 80 test images


def write_weaves(root, seed):
    """Write four faint weaves under random blotches, as BMP, whose bytes no library changes."""
    rng, numbers = np.random.default_rng(seed), itertools.count()
    x, y = np.meshgrid(np.arange(16), np.arange(16))
    for split, count in {"train": 24, "val": 8, "test": 20}.items():
        for (name, (across, down)), _ in itertools.product(WEAVES.items(), range(count)):
            blotches = rng.integers(40, 216, (4, 4, 3)).repeat(4, 0).repeat(4, 1)
            weave = 12 * (-1) ** (across * x + down * y + rng.integers(2))
            image = Image.fromarray((blotches + weave[:, :, None]).astype(np.uint8))
            write(root / split / name / f"{next(numbers)}.bmp", encoded(image, "BMP"))
    return root


def assert_losses(out, kind, expected):
    """Compare each training's first, middle and last loss, in the order of their first losses."""
    curves = (marker["result"]["curve"] for marker in stages(out, kind).values())
    losses = sorted([curve[i]["loss"] for i in (0, len(curve) // 2, -1)] for curve in curves)
    np.testing.assert_allclose(losses, expected, rtol=LOSS_TOLERANCE)


def assert_scores(scores, expected):
    by_method = {method: by_target["target"] for method, by_target in scores.items()}
    assert by_method == pytest.approx(expected, abs=SCORE_TOLERANCE)


def test_muldip(no_ray, tmp_path, monkeypatch):
    monkeypatch.setattr(Train, "is_brief", True)  # A trainer's start would be most of the time.
    scores = univ_ray.run(
        "muldip",
        source=write_weaves(tmp_path / "source", seed=0),
        targets=[write_weaves(tmp_path / "target", seed=1)],
        out=tmp_path / "out",
        methods=["muldip"],
        groupings=["clustering"],
        clusters=2,
        image_size=16,
        precision="fp32",
        train={"width": 16, "epochs": 1, "precision": "fp32"},
        resources=ONE_THREAD,
    )
    groupings = [m["result"]["group_of"] for m in stages(tmp_path / "out", "problem").values()]
    assert sorted(groupings) == [[0, 1, 0, 0], [0, 1, 2, 3]]
    expected = [
        [0.7060, 0.7386, 0.7614],  # FSFT of the next
        [0.8949, 0.6797, 0.6350],  # on the clusters
        [1.4515, 1.3914, 1.3645],  # on the given labels
        [1.4571, 1.2915, 1.2869],  # its FSFT
    ]
    assert_losses(tmp_path / "out", "train", expected)
    assert_scores(scores, {"reference": 38.75, "muldip": 33.75})


def test_fit(no_ray, tmp_path):
    scores = univ_ray.run(
        "fit",
        models=[download(tmp_path / "start")],
        sources=[write_weaves(tmp_path / "source", seed=0)],
        targets=[write_weaves(tmp_path / "target", seed=1)],
        out=tmp_path / "out",
        minutes=6000,  # so that no step depends on this machine's speed
        trials=0,
        precision="fp32",
        top={"share": 0.95, "epochs": 4, "learning_rate": 0.002},
        resources=ONE_THREAD,
    )
    assert_losses(tmp_path / "out", "top", [[1.8872, 1.5440, 1.3705]])
    # What its key is made of: were that to change, an upgrade would train it again.
    kinds = {folder.name: marker["kind"] for folder, marker in stages(tmp_path / "out").items()}
    (top,) = stages(tmp_path / "out", "top").values()
    assert (top["format"], [kinds[key] for key in top["needs"]]) == (1, ["pass"])
    assert top["inputs"] == {
        "epochs": 4,
        "batch_size": None,
        "learning_rate": 0.002,
        "sources": [[False, 96, False]],
        "seed": 1142499292,
    }
    assert_scores(scores, {"start": 30.0, "single": 33.75, "fitted": 92.5})
    candidates = read_csv(tmp_path / "out/candidates.csv")
    assert [row["note"] for row in candidates] == ["", "fitted", "", "single", "", ""]
    gains = [float(row["loss removed (%)"]) for row in candidates]
    assert gains == pytest.approx([0.0, 83.71, 1.94, 2.58, 82.9, 83.22], abs=0.1)
