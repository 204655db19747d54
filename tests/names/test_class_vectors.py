"""The stage that embeds class names, run in this process."""

import numpy as np
import safetensors.numpy

from tests.helpers import COLOURS
from univ_ray.data.class_names import name_classes
from univ_ray.evaluation.class_vectors import ClassVectors
from univ_ray.models.names import NamedNetwork
from univ_ray.models.stages import Composed, Import
from univ_ray.models.text_tower import TextTower
from univ_ray.runtime.plan import ON_THE_DRIVER
from univ_ray.storage import Location


def test_class_vectors_are_the_text_towers_and_none_suits_a_fusion(colour_model, tmp_path):
    model, classes = str(colour_model("clip")), list(COLOURS)
    network = Import(Location.of(tmp_path), NamedNetwork(model))
    stage = ClassVectors.plan(network, classes)
    stage.execute(ON_THE_DRIVER)
    stored = safetensors.numpy.load(stage.file.read_bytes())
    head = TextTower(model).build_head(name_classes(classes))
    assert np.allclose(stored["weights"], head.weights)
    assert np.allclose(stored["projection"], head.projection)
    assert ClassVectors.plan(Composed([network, network]), classes) is None
