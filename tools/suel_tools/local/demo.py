"""`suel demo`: simulated hospitals and patients, real models, and a real study on default terms."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn import ensemble
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.tree import DecisionTreeClassifier

import suel
from suel.arrays import Floats
from suel.model.base import EnsembleModel
from suel.statistics.ranking_metrics import compute_ranking_metrics
from suel_tools.local import simulation
from suel_tools.local.merging import merge_site_outcomes
from suel_tools.output import results
from suel_tools.output.destinations import FileSet, OutputDirectory, lock_output_directory
from suel_tools.output.rows import write_rows
from suel_tools.terminal import console, study_display

COHORT_SIZE, TRAINING_PATIENT_COUNT, MEASUREMENT_COUNT, PREVALENCE = 10_000, 300, 4, 0.2
# The disease's effect on each hospital's measurements, in standard deviations, and its models.
HOSPITALS = {
    "north": (1.8, ("logit", "forest", "tree")),
    "east": (1.4, ("logit", "boost", "neighbours")),
    "south": (1.0, ("bayes", "trees", "neighbours")),
    "west": (0.3, ("logit", "bayes", "tree")),
}


HOSPITAL_FILES = FileSet("hospitals", [f"hospitals/{name}.csv" for name in HOSPITALS])
RESULT_FILES = results.make_result_file_set(report=True, sites=HOSPITALS)


def run_demo(out: Path) -> None:
    """Write four simulated hospitals' tables to the directory `out`, and run their study."""
    tables, labels = _simulate_hospitals()
    writers = {
        file: partial(write_rows, frame=table.sample(fraction=1, shuffle=True, seed=len(name)))
        for file, (name, table) in zip(HOSPITAL_FILES.names, tables.items(), strict=True)
    }
    with lock_output_directory(out, (), RESULT_FILES) as directory:
        files = dict(zip(tables, directory.publish_files(HOSPITAL_FILES, writers), strict=True))
        _run_study(directory, files, tables, labels)


def _run_study(
    directory: OutputDirectory,
    files: dict[str, Path],
    tables: dict[str, pl.DataFrame],
    labels: Floats,
) -> None:
    """Run a private study of the hospitals' `files`, save it in `directory` and print it.

    `tables` hold the same scores in memory, and `labels` (rows,) serve only to judge the result.
    """
    console.out.print(
        "This is a simulation. Four hospitals each trained three models on their own invented "
        f"patients and measurements. They score {COHORT_SIZE:,} other patients, and combine the "
        "scores without seeing each other's or any label, under differential privacy with "
        "ε = 1."
    )
    with study_display.display_progress() as progress:
        outcomes = simulation.run_simulation(files, {}, {"joint_scores": True}, progress)
    shared = merge_site_outcomes(outcomes)
    assert shared.ids is not None and shared.scores is not None
    written = results.publish_study(directory, RESULT_FILES, shared, outcomes, report=True)
    _show_groups(shared.model)
    console.show_model(shared.model)
    console.out.print(study_display.format_bytes_sent(outcomes.values()))
    pooled_scores = pl.concat([table.drop("id") for table in tables.values()], how="horizontal")
    _show_accuracy(labels, shared.scores[shared.ids.arg_sort()], pooled_scores, shared.model)
    console.show_written(written)


def _simulate_hospitals() -> tuple[dict[str, pl.DataFrame], Floats]:
    """Return each hospital's scores for the cohort in ID order, and the hidden labels (rows,)."""
    rng, tables = np.random.default_rng(0), {}
    is_ill = (rng.random(COHORT_SIZE + TRAINING_PATIENT_COUNT) < PREVALENCE).astype(np.float64)
    for hospital, (effect, kinds) in HOSPITALS.items():
        # A hospital's measurements all reflect one organ, so its models err together.
        organ = effect * is_ill + rng.standard_normal(len(is_ill))
        x = organ[:, np.newaxis] + rng.standard_normal((len(is_ill), MEASUREMENT_COUNT))
        scores = {"id": [f"patient-{number:04}" for number in range(COHORT_SIZE)]}
        for kind in kinds:
            model = _make_estimator(kind).fit(x[COHORT_SIZE:], is_ill[COHORT_SIZE:])
            scores[f"{hospital}_{kind}"] = model.predict_proba(x[:COHORT_SIZE])[:, 1]
        tables[hospital] = pl.DataFrame(scores)
    return tables, is_ill[:COHORT_SIZE]


def _make_estimator(kind: str) -> Any:
    """Return an unfitted scikit-learn pipeline for the model named `kind` in HOSPITALS."""
    estimators = {
        "logit": LogisticRegression(),
        "forest": ensemble.RandomForestClassifier(50, random_state=0),
        "trees": ensemble.ExtraTreesClassifier(50, random_state=0),
        "boost": ensemble.GradientBoostingClassifier(n_estimators=30, random_state=0),
        "tree": DecisionTreeClassifier(max_depth=2, random_state=0),
        "neighbours": KNeighborsClassifier(),
        "bayes": GaussianNB(),
    }
    return make_pipeline(StandardScaler(), estimators[kind])


def _show_groups(model: EnsembleModel) -> None:
    """Print the predictors in each latent group of `model`."""
    members = defaultdict(list)
    for name, group in model.groups.items():
        members[group].append(name)
    console.out.print("\nGroups of predictors that err together", style="bold")
    for group, names in sorted(members.items()):
        console.out.print(f"  {group}: {', '.join(names)}")
    console.out.print()


def _show_accuracy(
    labels: Floats, joint_scores: Floats, scores: pl.DataFrame, model: EnsembleModel
) -> None:
    """Print the ROC-AUC on `labels` of `joint_scores`, and of baselines from all `scores`."""
    predictor_aucs = {
        column.name: compute_ranking_metrics(column.to_numpy(), labels).roc_auc for column in scores
    }
    best = max(predictor_aucs, key=predictor_aucs.__getitem__)
    pooled = suel.fit(scores, sources=model.sources).score(scores)
    aucs = {
        "suel": compute_ranking_metrics(joint_scores, labels).roc_auc,
        "suel with all the scores in one place, and no noise": compute_ranking_metrics(
            pooled, labels
        ).roc_auc,
        "average": compute_ranking_metrics(scale(scores.to_numpy()).mean(1), labels).roc_auc,
        f"best single model ({best}), picked with the labels": predictor_aucs[best],
    }
    console.out.print("\nROC-AUC, from labels that the fit never saw", style="bold")
    for name in sorted(aucs, key=aucs.__getitem__, reverse=True):
        console.out.print(f"  {aucs[name]:.4f}  {name}")
