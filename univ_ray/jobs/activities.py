"""What progress lines call the work of each kind of stage."""

from univ_ray.runtime.stages import Stage

_EXTRACTING = "extracting features of {}"
_FITTING = "fitting and scoring {}"
# By `Stage.kind`, which names a stored folder and so cannot change. Each takes the stage's label.
_ACTIVITIES = {
    # data
    "ingest": "reading {}",
    "problem": "grouping the classes ({})",
    "subset": "selecting the images of {}",
    # networks
    "import": "loading {}",
    "train": "training {}",
    "top": "fine-tuning {}",
    "cut": "choosing the layers to freeze in {}",
    "mix": "averaging weights ({})",
    "readout": "assembling {}",
    "compose": "assembling {}",
    "scale": "weighting the layers of {}",
    "reduce": "reducing dimensions ({})",
    "graph": "converting {} to ONNX",
    "int8": "converting {} to int8",
    "timing": "exporting and timing {}",
    # features
    **dict.fromkeys(["features", "pass", "toppass", "layers", "scaled"], _EXTRACTING),
    "names": "embedding {}",
    # evaluation
    "cv": "cross-validating {}",
    **dict.fromkeys(["probe", "head", "zeroshot"], _FITTING),
    "teacher": "labelling the unlabelled images with {}",
    "components": "reducing {}",
    # linear
    "codes": "compressing the features of {}",
    "descent": "training {}",
    "answers": "scoring {}",
    # semantic
    "bank": "loading the concepts of {}",
    "namedbank": "embedding the names {}",
    "detectors": "training detectors {}",
    "boxes": "extracting features from the boxes {}",
    "signatures": "computing signatures ({})",
    # namrank
    "texts": "encoding the captions ({})",
    "namecons": "finding {} clusters",
    "align": "training the image-text space ({})",
    "cca": "fitting the image-text space ({})",
    # analyze, review
    "analysis": "comparing the filters of {}",
    "review": "checking the labels of {}",
}


def describe_work(stage: Stage) -> str:
    """Say what a running stage does, as in `cross-validating best on birds`."""
    return _ACTIVITIES.get(stage.kind, stage.kind + " {}").format(stage.label)
