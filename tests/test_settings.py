import re
from pathlib import Path

import pytest

from tests.helpers import write
from univ_ray.config import gather, job_for, load_settings, setting_names
from univ_ray.errors import InputError
from univ_ray.settings import JOBS, MethodRecipe, MuldipSettings, TuneSettings

ROOT = Path(__file__).parent.parent
BASE = "source: s\ntargets: [a, b]\ntrain:\n  epochs: 3\n  width: 64\n"


def test_flags_replace_the_config_and_overrides_replace_both(tmp_path):
    flags = {"targets": ["c"], "out": "flag", "source": None}
    overrides = ["out=1.10", "train.epochs=7", "train.learning_rate=1e-3", "methods=[fsft,muldip]"]
    found = load_settings(MuldipSettings, write(tmp_path / "c.yaml", BASE), flags, overrides)
    assert (found.source, found.targets, found.out) == ("s", ["c"], "1.10")
    assert (found.train.epochs, found.train.width, found.train.learning_rate) == (7, 64, 0.001)
    assert found.methods == ["fsft", "muldip"]


@pytest.mark.parametrize(
    ("text", "overrides", "cause"),
    [
        (BASE, ["train.epoch=2"], "Did you mean 'train.epochs'"),
        (BASE, ["trian.epochs=2"], "Did you mean 'train.epochs'"),
        (BASE, ["train.epochs=0"], "train.epochs=0: Input should be greater than 0"),
        (BASE, ["train=3"], "is a section"),
        (BASE, ["epochs"], "not KEY=VALUE"),
        (BASE + "train:\n  flip: false\n", [], "'train' is set twice"),
        (BASE + "cache: ${NO_SUCH_VARIABLE}/x", [], "environment variable NO_SUCH_VARIABLE"),
        ("targets: [a", [], "not valid YAML"),
        ("targets: a", [], "Give --source"),
        ("source: !!python/object/apply:os.getcwd []", [], "not valid YAML"),
    ],
)
def test_bad_settings_are_explained(tmp_path, text, overrides, cause):
    with pytest.raises(InputError, match=cause):
        load_settings(MuldipSettings, write(tmp_path / "c.yaml", text), overrides=overrides)


@pytest.mark.parametrize("config", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_load(config, monkeypatch):
    monkeypatch.setenv("UNIV_RAY_DATA", "/data")
    values = {"targets": "/data/given-by-a-flag", **gather(config)}
    TuneSettings(search=values.pop("search", {}))
    settings = JOBS[job_for(values)].model_validate(values)
    assert all(path.startswith(("/data/", "demo:", "torchvision:")) for path in settings.targets)


def test_the_manual_lists_exactly_the_settings():
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    listed = set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE))
    assert listed == {
        n for kind in (*JOBS.values(), TuneSettings, MethodRecipe) for n in setting_names(kind)
    }
