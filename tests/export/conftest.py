from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from tests.helpers import encoded, picture, small_model
from univ_ray.evaluation.calibration import Calibration
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.out_of_distribution import OutOfDistributionDetector, _to_examples
from univ_ray.models.network import Network
from univ_ray.models.representation import Representation
from univ_ray.models.spec import ModelSpec, Reading, probe_file
from univ_ray.storage import Location

CLASSES = ["red", "green", "blue"]


def save_classifier(folder, network, calibration=Calibration(3.0), scale=None):  # noqa: B008
    """Save a model whose target `colours` has the nearest of three pictures as its label."""
    where = Location.of(folder)
    where.mkdir()
    network.save_weights(where)
    files = [encoded(picture(colour, colour)) for colour in CLASSES]
    pixels = np.stack([network.spec.view.read(file) for file in files])
    features = Representation([network], normalize=False).embed([pixels])
    weights = np.linalg.pinv(features - features.mean(0), rcond=1e-3).T.astype(np.float32)
    signs = np.ones(network.width, np.float32)
    detector = OutOfDistributionDetector(signs, _to_examples(features), np.zeros(1))
    # Halfway between a new picture of a class and a flat one.
    flat = [Image.new("L", (20, 20), value) for value in (3, 187)]
    others = [encoded(image) for image in (picture("new", "red"), *flat)]
    pixels = np.stack([network.spec.view.read(file) for file in others])
    near, *far = detector.cosines(Representation([network], False).embed([pixels])).max(1)
    detector = replace(detector, threshold=np.array([(near + max(far)) / 2]))
    head = weights, -weights @ features.mean(0), CLASSES, bool(calibration.thresholds), "svm"
    Classifier(*head, {}, calibration, detector).save(probe_file(where))
    about = {"probes": ["colours"], "readings": {"colours": Reading(pixel_scale=scale)}}
    ModelSpec(networks=[network.spec], normalize=False, **about).write(where)
    return folder


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return Network.load(Location.of(small_model(tmp_path_factory.mktemp("network") / "small")))
