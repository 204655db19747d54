"""Nearest neighbours, k-means and product quantisation, by faiss in a process of its own.

faiss and torch each bring an OpenMP runtime, and on macOS a process that loads both crashes. So
this file runs as a script for each call, and must import nothing else of the package.
"""

import contextlib
import functools
import pickle
import sys
from collections.abc import Callable
from subprocess import PIPE, Popen
from typing import ParamSpec, TypeVar

import numpy as np

P = ParamSpec("P")
T = TypeVar("T")


def _in_own_process(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        command = [sys.executable, "-P", __file__, function.__name__]
        with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE) as process:
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):  # Its own error says more.
                pickle.dump((args, kwargs), process.stdin, protocol=5)  # which copies no array
            answer, errors = process.communicate()
        if process.returncode:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"faiss ended with status {process.returncode}. {cause}")
        return pickle.loads(answer)

    return call


@_in_own_process
def cosine_search(database: np.ndarray, queries: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """Find each query's `count` most similar database rows: their cosines and their indices."""
    import faiss

    database, queries = _rows(database), _rows(queries)
    faiss.normalize_L2(database)
    faiss.normalize_L2(queries)
    return faiss.knn(queries, database, min(count, len(database)), faiss.METRIC_INNER_PRODUCT)


@_in_own_process
def nearest_others(
    points: np.ndarray, count: int, exact_up_to: int = 30_000
) -> tuple[np.ndarray, np.ndarray]:
    """Find each unit row's nearest other rows: their cosines and their indices, the nearest first.

    Many rows are searched in an inverted index over their principal components, which misses a few.
    """
    import faiss

    points = _rows(points)
    rows, width = points.shape
    count = min(count, rows - 1)
    if rows <= exact_up_to:
        indices = faiss.knn(points, points, count + 1, faiss.METRIC_INNER_PRODUCT)[1]
    else:
        lists = int(2 * rows**0.5)
        sample = points[np.random.default_rng(0).permutation(rows)[: 40 * lists]]
        reduction = faiss.PCAMatrix(width, min(width, 128))
        reduction.train(sample)
        reduced = reduction.apply(points)
        centres = faiss.IndexFlatL2(reduction.d_out)
        index = faiss.IndexIVFFlat(centres, reduction.d_out, lists)
        index.train(reduction.apply(sample))
        index.add(reduced)
        index.nprobe = 6
        # Neighbours in turn, so that the lists they read stay in the processor's cache.
        order = np.argsort(centres.assign(reduced, 1)[:, 0])
        indices = index.search(reduced[order], 2 * count + 1)[1][np.argsort(order)]
    cosines = np.empty(indices.shape, np.float32)
    for start in range(0, rows, 1024):
        batch = slice(start, start + 1024)
        cosines[batch] = np.einsum("id,ikd->ik", points[batch], points[indices[batch]])
    cosines[(indices < 0) | (indices == np.arange(rows)[:, None])] = -1
    best = np.argsort(-cosines, axis=1, kind="stable")[:, :count]
    return np.take_along_axis(cosines, best, 1), np.take_along_axis(indices, best, 1)


@_in_own_process
def kmeans(
    points: np.ndarray, clusters: int, seed: int, nearest: int = 1, **options: int
) -> np.ndarray:
    """Cluster the points, and give each one's `nearest` clusters. `options` are faiss's."""
    import faiss

    points = _rows(points)
    options |= {"seed": seed % 2**31, "min_points_per_centroid": 1}
    model = faiss.Kmeans(points.shape[1], clusters, **options)
    model.train(points)
    return model.index.search(points, nearest)[1]


@_in_own_process
def train_codebooks(points: np.ndarray, runs: int, iterations: int, seed: int) -> np.ndarray:
    """Learn a product quantiser's centroids: runs x 256 x dimensions in a run."""
    import faiss

    quantizer = faiss.ProductQuantizer(points.shape[1], runs, 8)
    quantizer.cp.seed = seed % 2**31
    quantizer.cp.niter = iterations
    quantizer.cp.min_points_per_centroid = 1
    quantizer.train(_rows(points))
    return faiss.vector_to_array(quantizer.centroids).reshape(runs, 256, -1)


@_in_own_process
def quantize(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Return the number of the nearest centroid for each run of each point."""
    import faiss

    quantizer = faiss.ProductQuantizer(points.shape[1], len(centroids), 8)
    faiss.copy_array_to_vector(centroids.ravel(), quantizer.centroids)
    return quantizer.compute_codes(_rows(points))


def _rows(points: np.ndarray) -> np.ndarray:
    return np.require(points, np.float32, ["C", "W"])


if __name__ == "__main__":
    args, kwargs = pickle.load(sys.stdin.buffer)
    pickle.dump(globals()[sys.argv[1]].__wrapped__(*args, **kwargs), sys.stdout.buffer)
