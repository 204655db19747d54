import numpy as np
import pytest

from tests.helpers import read_csv, write
from univ_ray.cli import main
from univ_ray.evaluation.universality import ScoreTable

WIDE = "method,birds,cars,dogs\nbase,50.0,80.0,90.0\nnew,60.0,70.5,90.0\nold,0.0,85.0,95.0\n"
LONG = "method,target,metric,score\n" + "".join(
    f"{row['method']},{target},accuracy,{row[target]}\n"
    for row in read_csv(WIDE)
    for target in ("birds", "cars", "dogs")
)
# Worked out from the formulas. VDC: 1000 * (0.6^2 + 0.2625^2 + 0.5^2) for `new`.
EXPECTED = """method,avg,rg,borda,vdc,anrg,mnrg
base,73.3333,0.0,5.5,750.0,0.0,0.0
new,73.5,0.1667,5.5,678.9062,-9.1667,0.0
old,60.0,-13.3333,7.0,953.125,-8.3333,25.0
"""


@pytest.fixture
def score(tmp_path, capsys):
    def run(text, *flags):
        status = main(
            ["score", str(write(tmp_path / "t.csv", text)), "--reference", "base", *flags]
        )
        output = capsys.readouterr()
        return status, output.err if status else output.out

    return run


SAVED_FORMS = {
    "wide": WIDE,
    "long": LONG,
    "decimal commas": WIDE.replace(",", ";").replace(".", ","),
    "quoted decimal commas": WIDE.replace("70.5", '"70,5"'),
    "tabs and percent signs": WIDE.replace(",", "\t").replace(".0", " %"),
    "bom and crlf": "\ufeff" + LONG.replace("\n", "\r\n"),
    "header case": LONG.replace("method,target,metric,score", " Method,TARGET ,Metric,Score (%)"),
    "title": "Table 4, our results\n\n" + WIDE,
    "padded title and a remark": "Results,,,\n,,,\n" + WIDE + ",,,\nSource: our runs,,,\n",
    "unnamed first column": WIDE.replace("method", ""),
    "row numbers": "\n".join(f"{i or ''},{row}" for i, row in enumerate(WIDE.splitlines())),
    "a column of means": "\n".join(f"{r},{i or 'Avg'}" for i, r in enumerate(WIDE.splitlines())),
    "a column of costs": "\n".join(f"{r},{i or 'Params (M)'}" for i, r in enumerate(WIDE.split())),
    "a column of remarks": WIDE.replace("\n", ",checked\n"),
    "a row of means": WIDE + "Mean,36.7,78.5,91.7\n",
    "a wide title": "Results,2024,v2,final\n" + WIDE.replace("method", "system"),
    "a row per target": "target,base,new,old\nbirds,50,60,0\ncars,80,70.5,85\ndogs,90,90,95\n",
    "spaces": WIDE.replace(",", "   "),
}


@pytest.mark.parametrize("text", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_a_table_as_people_save_it(score, text):
    assert score(text) == (0, EXPECTED)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WIDE.replace("70.5", ""), "line 3: 'new' on 'cars' is ''"),
        (WIDE.replace("70.5", "nan"), "not a number"),
        (WIDE.replace("70.5", "705"), "outside 0 to 100"),
        (WIDE.replace("70.5", "70,5"), "line 3: 5 cells"),
        (WIDE + "New,1,2,3\n", "second score"),
        (WIDE + "newest,,,\n", "'newest' on 'birds'"),
        (LONG.replace("old,dogs,accuracy,95.0\n", ""), "no score for 'old on dogs'"),
        (LONG.replace("new,cars,accuracy", "new,cars,top5"), "Use one metric"),
        (WIDE.replace("base", "bases"), "Did you mean 'bases'"),
        (WIDE.partition("\n")[2], "no header"),
        ("method,a\nbase,0.5\nnew,0.6\n", "--maximum 1"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(score, text, cause):
    status, message = score(text)
    assert status == 2
    assert cause in message


def test_a_method_may_be_called_mean(score):
    assert score(WIDE.replace("old", "mean")) == (0, EXPECTED.replace("old", "mean"))


def test_fractions(score):
    assert "new,60.0,10.0,2.0,360.0,20.0,20.0" in score("x,a\nbase,.5\nnew,.6", "--maximum", "1")[1]


def test_a_perfect_reference_leaves_its_target_out_of_the_normalised_gains():
    table = ScoreTable(["a", "b"], ["x", "y"], np.array([[100.0, 50], [90, 75]]), "a")
    found = table.universality()
    assert (found["b"]["mnrg"], found["b"]["anrg"], found["a"]["vdc"]) == (50, 50, 500)
    assert "'x'" in table.notes()[0]


def test_the_thesis_table_is_reproduced(thesis_tables, capsys):
    main(["score", str(thesis_tables / "thesis-table-4.4-scores.csv"), "--reference", "REFERENCE"])
    ours = read_csv(capsys.readouterr().out)
    printed = read_csv(thesis_tables / "thesis-table-4.5-printed.csv")
    for found, row in zip(ours, printed, strict=True):
        for name in ("Avg", "RG", "aNRG", "mNRG"):
            assert float(found[name.lower()]) == pytest.approx(float(row[name]), abs=0.06)
    # The printed Borda counts cannot be right, as they add up to 668; their order is.
    assert sum(float(row["borda"]) for row in ours) == 660
    order = np.argsort([float(row["borda"]) for row in ours])
    assert np.array_equal(order, np.argsort([float(row["BC"]) for row in printed]))
