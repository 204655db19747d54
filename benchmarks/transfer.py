"""A small job: a download scored on 1,400 photos, against a script; then again with changes."""

import itertools
import os
import tempfile
from pathlib import Path

from PIL import Image, ImageOps

from benchmarks.measure import column, python, run_job, shared_data, timed

MODEL = "facebook/dinov2-small@98"
CLASSES, EACH, ADDED = 70, 20, 20


def lay_out(root: Path) -> None:
    """Enlarge birds to the size of photos. `added` holds one more of some classes."""
    folders = sorted(shared_data("cub200/images").iterdir())
    large = (folder for folder in folders if len(list(folder.glob("*.jpg"))) > EACH)
    for number, folder in enumerate(itertools.islice(large, CLASSES)):
        places = ["photos/train", "photos/test"] * (EACH // 2) + ["added"] * (number < ADDED)
        for place, file in zip(places, sorted(folder.glob("*.jpg")), strict=False):
            (root / place / folder.name).mkdir(parents=True, exist_ok=True)
            photo = ImageOps.cover(Image.open(file).convert("RGB"), (375, 375))
            photo.save(root / place / folder.name / file.name, quality=90)


def scored(title: str, root: Path, out: str, *settings: str) -> float:
    job = ["transfer", "--model", MODEL, "--target", root / "photos", "--out", root / out]
    seconds = run_job(*job, *settings).seconds
    print(f"{title}: {seconds:.1f} s, {column(root / out / 'scores.csv', 'score')[0]:.1f}%")
    return seconds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        lay_out(root)
        os.environ["HF_HUB_OFFLINE"] = "1"  # Neither side waits for the network.
        seconds, score = timed(python, "-m", "benchmarks.transfer_script", root / "photos")
        print(f"the script: {seconds:.1f} s, {float(score):.1f}%")
        print(f"  {seconds / scored('univ-ray', root, 'out'):.2f}x")
        print(f"  {seconds / scored('in int8', root, 'int8', 'precision=int8'):.2f}x")
        scored("another probe", root, "out", "probe.protocol=logistic")
        for file in (root / "added").glob("*/*"):
            file.rename(root / "photos/train" / file.parent.name / file.name)
        scored(f"{ADDED} more images", root, "out")
