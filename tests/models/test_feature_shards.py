"""What feature extraction stores, and which thread does what."""

import threading

import numpy as np
import pytest
import torch

from tests.helpers import COLOURS, class_folders
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.ingest import Ingest
from univ_ray.data.shards import Codec
from univ_ray.models import feature_shards
from univ_ray.models.derived import SplitPointSearch
from univ_ray.models.devices import as_input
from univ_ray.models.extractor import Extractor
from univ_ray.models.features import Features
from univ_ray.models.layers import record_layers
from univ_ray.models.names import resolve
from univ_ray.models.network import Network
from univ_ray.models.spec import NetworkSpec, default_view
from univ_ray.models.stages import Import
from univ_ray.runtime.plan import ON_THE_DRIVER
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.storage import Location


def cache_activations(folder, peak, precision):
    """Run a transformer whose embedding has one channel of this size, as large ones have."""
    torch.manual_seed(0)
    network = Network(NetworkSpec(backbone="timm/test_vit", view=default_view(32))).eval()
    network.backbone.patch_embed.proj.bias.data[0] = peak
    (model := Location.of(folder / "model")).mkdir()
    network.save(model)
    (samples,) = Catalogue().targets([str(class_folders(folder / "data", COLOURS, 4))], 0).values()
    imported = Import(Location.of(folder / "stages"), resolve(str(model), samples)[0][0])
    data = Ingest(imported.store, "data", samples, Codec.for_features(imported.view, samples), 0)
    stage = Features(imported, data, precision, activations_at=SplitPointSearch(imported, 0.5))
    for need in in_dependency_order([stage]):
        need.execute(ON_THE_DRIVER)
    return network, stage


@pytest.mark.parametrize(
    ("peak", "precision", "dtype"),
    [(10, "fp32", np.float16), (1e6, "fp32", np.float32), (1e6, "bf16", np.float32)],
)
def test_cached_activations_keep_values_that_fp16_cannot_hold(peak, precision, dtype, tmp_path):
    network, stage = cache_activations(tmp_path, peak, precision)
    layer, pixels = stage.split_point.layer, stage.data.shards.read_all()[1]
    with torch.no_grad(), record_layers(network.backbone, [layer]) as outputs:
        network(as_input(torch.tensor(pixels)))
    cached = stage.activations.read_all()[1]
    assert cached.dtype == dtype and cached.max() > 0.9 * peak
    tolerance = 1e-3 if precision == "fp32" else 3e-2
    assert np.allclose(cached, outputs[layer], rtol=tolerance, atol=tolerance)


def test_the_thread_that_drives_the_device_neither_copies_nor_writes(tmp_path, monkeypatch):
    threads = {}

    def note_thread(owner, name):
        def noted(*arguments):
            threads.setdefault(name, set()).add(threading.current_thread())
            return function(*arguments)

        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, noted)

    note_thread(Extractor, "with_layers")
    note_thread(Extractor, "fetch")
    note_thread(feature_shards, "write_shard")
    cache_activations(tmp_path, 10, "fp32")
    assert threads["with_layers"] == {threading.current_thread()}
    assert threading.current_thread() not in threads["write_shard"]
    assert threads["write_shard"] <= threads["fetch"]
