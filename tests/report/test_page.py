import io

import numpy as np
from PIL import Image

from univ_ray.evaluation.calibration import Calibration
from univ_ray.evaluation.intervals import Evidence
from univ_ray.evaluation.mistakes import tabulate_predictions
from univ_ray.evaluation.outcome import Diagnostics, Scored
from univ_ray.evaluation.universality import ScoreTable
from univ_ray.report.findings import Diagnosis, MethodSummary, Results
from univ_ray.report.page import write_report
from univ_ray.storage import Location


def test_a_thousand_classes_and_fifty_targets_stay_under_ten_megabytes(tmp_path):
    rng = np.random.default_rng(0)
    classes = [f"<i>class</i> number {index} of a long name" for index in range(1000)]
    ids = [f"folder/{index}.jpg" for index in range(2000)]
    answers = ids, rng.normal(size=(2000, 1000)), np.arange(2000) % 1000
    examined = Diagnostics(
        50, tabulate_predictions([answers], classes, Calibration(1))[1], [(1, 20), (2, 30)]
    )
    detailed = Image.fromarray(rng.integers(256, size=(40, 40, 3), dtype=np.uint8))
    detailed.resize((112, 112)).save(jpeg := io.BytesIO(), "JPEG", quality=70)
    pictures = dict.fromkeys(ids, jpeg.getvalue())

    targets, names = [f"target {index}" for index in range(50)], ["first", "second"]
    scored = Scored(scores={"accuracy": 50}, resamples=[], details={}, has_classifier=True)
    methods = [
        MethodSummary(n, "", None, 1, 8, 1, 1, 0, [dict.fromkeys(targets, scored)]) for n in names
    ]
    resampled = rng.uniform(40, 60, (20, 2, 50))
    evidence = Evidence(ScoreTable(names, targets, resampled[0], "first"), resampled[:1], resampled)
    findings = Results(
        *("transfer", "probes", "test", [0], evidence, dict.fromkeys(targets, "accuracy"), methods),
        *([], [], {}, []),
        diagnoses=[Diagnosis(target, "second", False, examined, pictures) for target in targets],
    )
    page = write_report(findings, Location.of(tmp_path / "report.html")).read_bytes()
    assert len(page) < 10**7
    assert page.count(b"data:image/jpeg") == 50 * 12
    assert b"<i>" not in page
    assert b'class="target" open' not in page
