"""The rows that `predict` gives, and writing them as CSV or Parquet."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.data.tables import to_csv
from univ_ray.errors import InputError
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.out_of_distribution import UNKNOWN
from univ_ray.jobs.outputs import OutputFile
from univ_ray.terminal import say

_FORMAT = 1
_ROW_GROUP = 2**16

Write = Callable[[pa.Table], None]


def _build_schema(multi_label: bool) -> pa.Schema:
    columns = {"id": pa.string(), "rank": pa.int32(), "label": pa.string()}
    columns |= {"probability": pa.float32()} | ({"present": pa.int8()} if multi_label else {})
    return pa.schema(columns, {"univ_ray.format": str(_FORMAT)})


def rank_classes(
    probe: Classifier, top_k: int, unknown: bool, ids: list[str], features: np.ndarray
) -> pa.Table:
    """List each image's best classes. With `unknown`, an off-topic image has one row instead."""
    margins = probe.margins(features)
    best = np.argsort(-margins, axis=1, kind="stable")[:, :top_k]
    declined = np.zeros(len(ids), bool)
    if unknown and probe.detector and ids:
        declined = probe.detector.is_unknown(features)
    images, ranks = np.nonzero(~declined[:, None] | (np.arange(best.shape[1]) == 0))
    classes, is_declined = best[images, ranks], declined[images]
    calibration = probe.calibrated
    columns = [
        pa.array(ids, pa.string()).take(images),
        ranks + 1,
        pa.array([*probe.classes, UNKNOWN]).take(
            np.where(is_declined, len(probe.classes), classes)
        ),
        pa.array(calibration.probabilities(margins)[images, classes], mask=is_declined),
    ]
    if probe.multi_label:
        columns.append(pa.array(calibration.chosen(margins)[images, classes], mask=is_declined))
    schema = _build_schema(probe.multi_label)
    return pa.table(columns, schema.names).cast(schema)


def check_suffix(out: str) -> str:
    if not out.partition("?")[0].lower().endswith((".parquet", ".csv")):
        raise InputError(f"{out}: --out must end in .parquet or .csv.")
    return out


@contextlib.contextmanager
def writing_predictions(output: OutputFile | None, multi_label: bool) -> Iterator[Write]:
    """Yield a function that appends rows to the file or, without one, prints them as CSV."""
    schema = _build_schema(multi_label)
    if not output:
        # A progress bar diverts `sys.stdout` to its terminal, which suits only a terminal's rows.
        yield _start_csv(None if sys.stdout.isatty() else sys.stdout, schema)
        return
    with output.writing() as partial:
        if partial.suffix.lower() == ".csv":
            with partial.open("w", encoding="utf-8", newline="") as file:
                yield _start_csv(file, schema)
        else:
            with _writing_parquet(partial, schema) as write:
                yield write
    say(f"{output.file}: written", stderr=True)


def _start_csv(file: TextIO | None, schema: pa.Schema) -> Write:
    header = [schema.names]  # It waits for the first rows, so that a refusal prints nothing.

    def write(rows: pa.Table) -> None:
        print(to_csv([*header, *zip(*rows.to_pydict().values(), strict=True)]), end="", file=file)
        header.clear()

    return write


@contextlib.contextmanager
def _writing_parquet(file: Path, schema: pa.Schema) -> Iterator[Write]:
    waiting: list[pa.Table] = []  # A row group for each batch would be slow to read.
    with pq.ParquetWriter(file, schema) as writer:

        def write(rows: pa.Table) -> None:
            waiting.append(rows)
            if sum(map(len, waiting)) >= _ROW_GROUP:
                writer.write_table(pa.concat_tables(waiting))
                waiting.clear()

        yield write
        if waiting:
            writer.write_table(pa.concat_tables(waiting))
