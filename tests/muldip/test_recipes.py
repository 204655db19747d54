"""What the methods are made of, read from their stages without running them."""

import pytest

from tests.helpers import load_settings, picture, small_model, write
from univ_ray.cli import job_named
from univ_ray.cli.commands import COMMANDS
from univ_ray.data.layouts import read_samples
from univ_ray.errors import InputError
from univ_ray.muldip.settings import MuldipSettings
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.training.stage import Train

pytestmark = pytest.mark.usefixtures("here")


def planned(*overrides, config=None):
    flags = {} if config else {"source": "data", "targets": ["data"]}
    comparison = job_named("muldip").plan(load_settings(MuldipSettings, config, flags, overrides))
    return {method.name: method for method in comparison.methods}


def networks(method, *overrides):
    return planned(f"methods=[{method}]", *overrides)[method].models[0].networks


def epochs(stages):
    return sum(stage.epochs for stage in in_dependency_order(stages) if isinstance(stage, Train))


@pytest.mark.parametrize(
    ("override", "first_phase_changes", "fsft_changes"),
    [
        ("seed=1", True, True),
        ("image_size=24", True, True),
        ("train.label_smoothing=0", True, True),
        ("fsft.alpha=0.5", False, True),
        ("fsft.narrow=false", False, True),
        ("probe.lam=0.1", False, False),
        ("resources.concurrent=1", False, False),
    ],
)
def test_a_setting_recomputes_what_depends_on_it(override, first_phase_changes, fsft_changes):
    changed = [networks(m)[0].key != networks(m, override)[0].key for m in ("reference", "muldip")]
    assert changed == [first_phase_changes, fsft_changes]


@pytest.mark.parametrize("method", ["finetuned", "reference:top=true"])
def test_fine_tuning_refuses_a_size_that_it_would_not_train_at(here, method):
    start = f"train.backbone={small_model(here / 'start')}", "train.pretrained=true"
    assert planned(f"methods=[{method}]", *start)
    with pytest.raises(InputError, match="keeps the pretrained network's size"):
        planned(f"methods=[{method}]", *start, "image_size=24")


def test_groupings_follow_from_the_files_that_are_given(here):
    write(here / "edges.txt", "all warm\nall cold\nwarm red\ncold green\ncold blue\n")
    write(here / "nodes.txt", "cold\n")
    assert [network.label for network in networks("mucale")] == ["original", "clustering"]
    files = "hierarchy.is_a=edges.txt", "hierarchy.nodes=nodes.txt"
    labels = [network.label for network in networks("mucale", *files)]
    assert labels == ["original", "categorical", "hierarchical", "clustering"]
    assert len({network.key for network in networks("ensemble", *files)}) == 4


@pytest.mark.parametrize("method", ["best", "muldip", "distilled", "finer"])
def test_a_control_is_the_smallest_ensemble_that_costs_as_much(method):
    own, control = networks(method), networks("mine", f"recipes.mine.control_of={method}")
    assert epochs(own) <= epochs(control)
    assert method == "distilled" or epochs(control) < epochs(own) + 10
    assert {type(network) for network in control} == {type(network) for network in own}
    trained = [stage for stage in in_dependency_order(control) if isinstance(stage, Train)]
    assert all(s.problems[0].label == "original" and not s.recipe.variation for s in trained)


def test_the_limits_of_fsft():
    rates = {name: networks(name)[0].recipe.lr_multiplier for name in ("frozen", "fsft", "sft")}
    assert rates == {"frozen": 0, "fsft": 0.1, "sft": 1}
    assert networks("fsft:alpha=1")[0].key == networks("sft")[0].key


def test_a_recipe_in_yaml_shares_the_built_in_networks(here):
    text = "recipes:\n  mine:\n    problems: [original, finer]\n    then: fsft\nmethods: mine\n"
    found = planned("source=data", "targets=data", config=write(here / "mine.yaml", text))
    first, second = found["mine"].models[0].networks
    assert first.start.key == found["reference"].models[0].networks[0].key
    assert (second.problems[0].label, second.recipe.width) == ("finer", 256)


def test_each_of_several_seeds_is_the_job_with_that_seed():
    keys = [model.networks[1].key for model in planned("seeds=[3,5]")["muldip"].models]
    assert keys == [networks("muldip", f"seed={seed}")[1].key for seed in (3, 5)]


def test_the_demo_says_what_is_generated():
    original, categorical = planned(config=COMMANDS["muldip"].demo)["muldip"].models[0].networks
    assert original.sets[0].samples.notes[0].startswith("Generated")
    assert categorical.problems[0].label == "categorical"
    assert len(read_samples("demo:digits")) == 1797


def test_two_halves_of_the_classes_cost_one_network(here):
    write(here / "data/pink/0.png", picture(0))
    assert len(networks("mine", "recipes.mine.control_of=splitting")) == 1


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ([], 1),
        (["train.batch_size=256"], 8),
        (["train.batch_size=100"], 3),
        (["resources.workers=16"], 4),
    ],
)
def test_a_batch_is_not_spread_thin_however_many_gpus_there_are(settings, most):
    (network,) = networks("reference", *settings)
    network.sets[0].data.size = 500
    assert network.max_workers == most
