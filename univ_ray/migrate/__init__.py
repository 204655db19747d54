"""Opening what earlier releases stored. No other package knows of them.

Stored files are converted as they are read. A stage store is converted once, by `convert_store`.
Where 0.1.0 or 0.2.0 trained a network in it, `EarlierStore` lets the same data and models keep the
keys that they had then, although splits, views and keys are made differently now. So an upgrade
trains nothing again.
"""

from univ_ray.migrate.earlier_store import EarlierIngest, EarlierStore, training_image_hashes
from univ_ray.migrate.models import dated_identity, upgrade_model, upgrade_probe
from univ_ray.migrate.outputs import adopt_output
from univ_ray.migrate.store import STORE_FORMAT, convert_store

__all__ = [
    "STORE_FORMAT",
    "EarlierIngest",
    "EarlierStore",
    "adopt_output",
    "convert_store",
    "dated_identity",
    "training_image_hashes",
    "upgrade_model",
    "upgrade_probe",
]
