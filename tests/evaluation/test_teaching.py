"""A student's head on a teacher's answers: held to scikit-learn, and free of leaks."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import Ridge

from univ_ray.evaluation.folds import draw_folds
from univ_ray.evaluation.head import fit_head
from univ_ray.evaluation.layer_groups import LayerGroups
from univ_ray.evaluation.target import Target
from univ_ray.evaluation.teaching import FOLDS, Answers, Lesson, fit_on_answers


def as_target(features, y):
    splits = np.full(len(y), "train")
    return Target(features.astype(np.float32), y, splits, list("abcd"), "single-label")


def teach(teacher, student, y, labelled):
    """Fit the student's head, with the first rows labelled and the others not."""
    y, layers = y[:labelled], LayerGroups([[teacher.shape[1]]])
    fold_of_row = np.argmax(draw_folds(y, None).masks, axis=0) % FOLDS
    target = as_target(teacher[:labelled], y)
    heads = (
        fit_head(target.of(fold_of_row != f), layers, [], "accuracy") for f in range(FOLDS + 1)
    )
    answers = np.stack([softmax(h.classifier.margins(teacher[labelled:]), axis=1) for h in heads])
    lesson = Lesson(student[labelled:].astype(np.float32), Answers(fold_of_row, answers))
    target, layers = as_target(student[:labelled], y), LayerGroups([[student.shape[1]]])
    return [fit_head(target, layers, [], "accuracy", lesson=given) for given in (None, lesson)]


def test_each_fold_is_scored_by_a_fit_without_it_on_its_own_answers():
    rng = np.random.default_rng(0)
    features, unlabelled = rng.normal(size=(20, 6)), rng.normal(size=(30, 6))
    positives, fold_of_row = rng.integers(2, size=(20, 3)).astype(float), np.arange(20) % 2
    answers = rng.uniform(size=(3, 30, 3))
    lesson = Lesson(unlabelled, Answers(fold_of_row, answers))
    taught = fit_on_answers(features, positives, np.ones(20), lesson, LayerGroups([[6]]), True)[0]

    def predict(kept, given):
        rows = np.column_stack([np.vstack([features[kept], unlabelled]), np.ones(kept.sum() + 30)])
        wanted = np.vstack([positives[kept], given]) - positives.mean(0)
        ridge = Ridge(0.5, fit_intercept=False).fit(rows, wanted)
        return ridge.predict(np.column_stack([features, np.ones(20)]))

    for fold in range(2):
        held = fold_of_row == fold
        assert taught.out_of_fold[held] == pytest.approx(predict(~held, answers[fold])[held])
    whole = predict(np.ones(20, bool), answers[2])
    assert features @ taught.matrix.T + taught.offsets == pytest.approx(whole, abs=1e-5)


def test_a_good_teacher_lifts_the_student_on_fresh_rows():
    rng = np.random.default_rng(0)
    y = np.arange(2000) % 4
    teacher = 4 * np.eye(8)[y] + rng.normal(size=(2000, 8))
    student = 2.5 * np.eye(100)[y] + rng.normal(size=(2000, 100))
    alone, taught = (
        np.mean(head.classifier.margins(student[1000:]).argmax(1) == y[1000:])
        for head in teach(teacher[:1000], student[:1000], y, 40)
    )
    assert taught > alone + 0.1


def test_labels_that_mean_nothing_score_at_chance():
    """A teacher that had seen the scored labels would pass them on, through similar images."""
    rng = np.random.default_rng(0)
    y, labelled = np.arange(80) % 4, rng.normal(size=(80, 200))
    features = np.vstack([labelled, np.tile(labelled, (5, 1)) + 0.3 * rng.normal(size=(400, 200))])
    _, taught = teach(features, features, y, 80)
    assert np.mean(taught.logits.argmax(1) == y) < 0.4
