"""Learning a descriptor's vocabularies from images. No label is read."""

import warnings
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

from univ_ray.data.reading import in_storage_order, read_views
from univ_ray.data.samples import Samples
from univ_ray.errors import InputError
from univ_ray.models.descriptors.encoding import Descriptor, Vocabulary
from univ_ray.models.descriptors.options import DescriptorOptions

_IMAGES = 1000
_PATCHES = 50_000
_PATCHES_PER_WORD = 100
_ITERATIONS = 25
_IMAGES_AT_ONCE = 32


def learn_descriptor(options: DescriptorOptions, samples: Samples) -> Descriptor:
    rng = np.random.default_rng(0)
    descriptor = Descriptor(options)
    table = samples.table.take(rng.permutation(len(samples))[:_IMAGES])
    per_image = -(-max(_PATCHES, _PATCHES_PER_WORD * options.words) // len(table))
    drawn = list(_sample_patches(descriptor, samples, table, per_image, rng))
    count = sum(len(kinds[0]) for kinds in drawn)
    if count < max(options.words, options.dimensions):
        raise InputError(
            f"{samples.root}: its readable images give {count:,} patches, too few for "
            f"{options.words:,} words in {options.dimensions} dimensions. Lower those, or add some."
        )
    for vocabulary, patches in zip(descriptor.vocabularies, zip(*drawn, strict=True), strict=True):
        assert isinstance(vocabulary, Vocabulary)
        _learn(vocabulary, np.concatenate(patches), options)
    return descriptor


def _sample_patches(
    descriptor: Descriptor,
    samples: Samples,
    table: pa.Table,
    per_image: int,
    rng: np.random.Generator,
) -> Iterator[list[np.ndarray]]:
    for rows in in_storage_order(table, _IMAGES_AT_ONCE):
        for images in read_views(
            samples.root, rows, [descriptor.options.view.with_scale(samples.pixel_scale)]
        )[1]:
            kinds = descriptor.local_descriptors(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
            chosen = rng.permutation(len(images) * kinds[0].shape[1])[: len(images) * per_image]
            yield [kind.flatten(0, 1).numpy()[chosen] for kind in kinds]


def _learn(vocabulary: Vocabulary, patches: np.ndarray, options: DescriptorOptions) -> None:
    fitting = {"max_iter": _ITERATIONS, "random_state": 0}
    # A rough vocabulary serves as well as a converged one, so those warnings are no news.
    with warnings.catch_warnings(action="ignore"):
        pca = PCA(options.dimensions, svd_solver="covariance_eigh")
        points = pca.fit_transform(patches.astype(np.float64))
        learnt = {"centre": pca.mean_, "axes": pca.components_.T}
        if options.kind == "bow":
            kmeans = KMeans(options.words, init="random", n_init=1, **fitting)
            learnt["means"] = kmeans.fit(points.astype(np.float32)).cluster_centers_
        else:
            # Flat patches are all alike, and would shrink a Gaussian to a point.
            floor = max(0.01 * points.var(0).mean(), 1e-8)
            mixture = GaussianMixture(
                options.words, covariance_type="diag", reg_covar=floor, **fitting
            ).fit(points)
            learnt |= {"means": mixture.means_, "variances": mixture.covariances_}
            learnt["priors"] = mixture.weights_.clip(min=1e-6)
    vocabulary.load_state_dict({k: torch.tensor(v.copy()) for k, v in learnt.items()}, strict=False)
