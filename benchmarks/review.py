"""`review` on labels of which some are changed at random: its ranking, and its calibration."""

import numpy as np
import pyarrow.parquet as pq

from benchmarks.measure import shared_data, timed
from univ_ray.audit_labels.stage import findings_in

DRAWS = 10


def plant_errors(name: str, classes: int, a_class: int, share: float, first_seed: int = 0) -> None:
    """Print means over the draws. The set's own wrong labels count as right."""
    table = pq.read_table(shared_data(f"features/{name}.parquet"))
    every, labels = table["features"].to_numpy(), table["label"].to_numpy()
    counts = []
    for seed in range(first_seed, first_seed + DRAWS):
        rng = np.random.default_rng(seed)
        chosen = rng.permutation(np.unique(labels))[:classes]
        members = [rng.permutation(np.flatnonzero(labels == c))[:a_class] for c in chosen]
        given = np.repeat(np.arange(classes), list(map(len, members)))
        features, rows = np.stack(every[np.concatenate(members)]), np.arange(len(given))
        changed = rng.permutation(rows)[: round(share * len(rows))]
        given[changed] = (given[changed] + rng.integers(1, classes, len(changed))) % classes
        names = list(map(str, range(classes))), list(map(str, rows))
        findings = findings_in(features.astype(np.float32), given, *names, rows, rows)
        doubtful = {int(f.id): f.score for f in findings if f.kind == "label"}
        scores, is_changed = np.array([*doubtful.values()]), np.isin([*doubtful], changed)
        sure = scores > 0.9
        of_all = len(rows), len(changed), len(scores), scores.sum(), is_changed.sum()
        counts.append([*of_all, sure.sum(), is_changed[sure].sum()])
    print(f"| {name} |", " | ".join(f"{mean:.3g}" for mean in np.mean(counts, 0)), "|", flush=True)


def time_at_scale(count: int = 1_000_000, classes: int = 100, width: int = 384) -> None:
    rng = np.random.default_rng(0)
    truth = rng.integers(classes, size=count)
    features = rng.standard_normal((count, width), np.float32)
    features += 0.5 * rng.standard_normal((classes, width), np.float32)[truth]
    rows = np.arange(count)
    names = list(map(str, range(classes))), list(map(str, rows))
    seconds, _ = timed(list, findings_in(features, truth, *names, rows, rows))
    print(f"review of {count:,} x {width} random features: {seconds:.0f} s")


if __name__ == "__main__":
    print("| features | images | changed | doubtful | expected | right | above 0.9 | right |")
    for name, classes, a_class in [("cub200", 9, 20), ("cub200", 40, 20), ("awa", 6, 30)]:
        for share in (0, 0.06):
            plant_errors(name, classes, a_class, share)
    time_at_scale()
