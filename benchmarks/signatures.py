"""Signatures over the thesis's 17,462 concepts, with generated detectors: time, memory, storage."""

from __future__ import annotations

import resource
import tempfile

import numpy as np
import pyarrow as pa

from benchmarks.measure import timed
from univ_ray.data.shards import COLUMNS, Shards, SparseCodec, VectorCodec, write_shards
from univ_ray.models.spec import SignatureSpec, largest_alpha
from univ_ray.semantic.stages import write_bank, write_signatures
from univ_ray.storage import Location

CONCEPTS, WIDTH, ROWS = 17_462, 512, 1024

if __name__ == "__main__":
    rng, names = np.random.default_rng(0), list(map(str, range(CONCEPTS)))
    levels = ["superordinate"] * 60 + ["basic"] * 20 + ["subordinate"] * (CONCEPTS - 80)
    below = {n: rng.choice(np.arange(60, CONCEPTS), 2000, False).tolist() for n in range(60)}
    rules: dict[str, dict[str, object]] = {
        "topk": {"count": 50},
        "cbs": {"alpha": 0.1 * largest_alpha(CONCEPTS)},
        "dcl": {"count": 50, "kept_levels": levels[::60], "descendants": below},
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Location.of(scratch)
        (out := folder / "out").mkdir()
        weights = 0.1 * rng.standard_normal((CONCEPTS, WIDTH), np.float32)
        write_bank(folder, weights, np.full(CONCEPTS, -9, np.float32))
        rows = pa.table(dict.fromkeys(COLUMNS, range(ROWS)) | {"split": ["train"] * ROWS})
        features = VectorCodec.encode(rng.standard_normal((ROWS, WIDTH), np.float32))
        pieces = write_shards(folder, rows.append_column("features", features), "features")
        for times in (2, 20):
            shards = Shards(folder, VectorCodec(WIDTH), tuple(pieces) * times)
            for rule, options in rules.items():
                given = {"names": names, "nodes": names, "levels": levels, "rule": rule, **options}
                spec = SignatureSpec.model_validate(given)
                seconds, (size, _) = timed(
                    write_signatures, shards, [folder], spec, SparseCodec(CONCEPTS), "cpu", out
                )
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
                print(
                    f"{rule}, {shards.rows:,} images: {shards.rows / seconds:,.0f} a second, "
                    f"{size.kept:.0f} values in {size.bytes:.0f} bytes, peak {peak:.2f} GB"
                )
