"""A program written against a release keeps working: names may be added here, and none removed."""

import inspect
import subprocess
import sys

import pytest

import univ_ray
from univ_ray import linear, zeroshot

PROMISED = {
    univ_ray.load: "model",
    univ_ray.fit: "data labels groups minutes out models max_ms max_mb unlabelled settings",
    univ_ray.embed: "images model device precision settings",
    univ_ray.review: "data labels groups model out settings",
    univ_ray.load_classifier: "model target device",
    univ_ray.run: "job settings",
    linear.LinearProbe: "lam loss device random_state",
    linear.SGDLinear: "objective lam rho step decay average "
    "epochs patience refit batch_size device random_state",
    zeroshot.LabelEmbedding: "objective lam step epochs mu values "
    "centre normalize dimensions shorten device random_state",
}


@pytest.mark.parametrize("public", PROMISED, ids=lambda public: public.__name__)
def test_arguments_keep_their_names_and_order(public):
    promised = PROMISED[public].split()
    assert list(inspect.signature(public).parameters)[: len(promised)] == promised


def test_run_refuses_as_the_command_does(tmp_path):
    with pytest.raises(univ_ray.InputError, match="nowhere: no such file"):
        univ_ray.run("muldip", source=tmp_path / "nowhere", targets=tmp_path)


def test_importing_the_package_imports_no_library():
    code = "import sys, univ_ray; print(*{'numpy', 'pyarrow', 'pydantic'} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", code]).strip()
