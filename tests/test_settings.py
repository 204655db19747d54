import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import load_settings, write
from univ_ray.cli import job_named, main, manual
from univ_ray.cli.commands import COMMANDS
from univ_ray.config import gather, list_settings
from univ_ray.errors import InputError
from univ_ray.muldip.settings import MethodRecipe, MuldipSettings
from univ_ray.tuning.job import job_for
from univ_ray.tuning.spaces import TuneSettings

ROOT = Path(__file__).parent.parent
JOBS = [job_named(name) for name, command in COMMANDS.items() if command.is_job]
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
        (BASE, ["epochs=2"], "Did you mean 'train.epochs'"),
        (BASE, ["train_epochs=2"], "Did you mean 'train.epochs'"),
        (BASE, ["lr=0.1"], "Did you mean 'train.learning_rate'"),
        (BASE, ["batch-size=8"], "Did you mean 'train.batch_size'"),
        (BASE, ["train.gpu=false"], "Did you mean 'resources.gpu'"),
        (BASE, ["fsft.epoch=2"], "Did you mean 'fsft.epochs'"),
        (BASE, ["xyzzy=1"], "--help lists them"),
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
    settings = job_for(values, JOBS).settings.model_validate(values)
    assert all(path.startswith(("/data/", "demo:", "torchvision:")) for path in settings.targets)


def test_every_setting_is_described_and_the_manual_is_current():
    page = (ROOT / "docs/configuration.md").read_text("utf-8")
    for kind in filter(None, [*map(manual.settings_of, COMMANDS), MethodRecipe]):
        for setting in list_settings(kind):
            assert setting.description, f"{kind.__name__}: {setting.name} needs a docstring"
            assert f"| `{setting.name}` |" in page
    remedy = "run: python -m univ_ray.cli.manual docs/configuration.md"
    assert manual.update_page(page) == page, remedy


def test_a_commands_help_lists_its_settings_with_their_defaults(capsys):
    with pytest.raises(SystemExit):
        main(["linear", "--help"])
    printed = " ".join(capsys.readouterr().out.split())
    assert "out=runs/linear The folder for results (--out)" in printed
    assert "targets (required)" in printed and "probe.average=true" in printed
    assert "](" not in printed


def test_the_plain_help_imports_no_settings():
    code = "import sys, univ_ray.cli as c; c.build_parser().format_help(); print(*sys.modules)"
    assert "pydantic" not in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_every_job_has_the_same_script():
    scripts = {path.stem: path.read_text() for path in ROOT.glob("jobs/*.py")}
    assert scripts.keys() == {"fit", "tune", *(job.name for job in JOBS)}
    assert len(set(scripts.values())) == 1
