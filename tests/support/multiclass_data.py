"""Predictors of several classes, with known confusions."""

import numpy as np
import polars as pl

LEVELS = ["low", "medium", "high", "urgent"]


def make_confusion_matrices(competence, class_count, seed=0):
    """Return (M, K, K) confusion matrices for predictors of this `competence` (M,)."""
    rng = np.random.default_rng(seed)
    known = (
        np.array(competence)[:, None, None] + rng.normal(0, 0.05, (len(competence), class_count, 1))
    ).clip(0, 1)
    return known * np.eye(class_count) + (1 - known) * rng.dirichlet(
        [3] * class_count, known.shape[:2]
    )


def sample_votes(matrices, row_count, class_priors=None, seed=0):
    """Return (row_count, M) votes drawn from the confusion `matrices`, and the true classes."""
    rng = np.random.default_rng([seed, 1])
    truth = rng.choice(matrices.shape[1], row_count, p=class_priors)
    draws = rng.random((len(matrices), row_count, 1))
    return (matrices[:, truth].cumsum(2)[:, :, :-1] < draws).sum(2).T, truth


def make_vote_frame(codes, words=None):
    """Return the `codes` (rows, M) as a frame with IDs, spelled as `words` if given."""
    columns = {
        f"p{j}": column if words is None else np.array(words)[column]
        for j, column in enumerate(codes.T)
    }
    return pl.DataFrame({"id": [f"row{n}" for n in range(len(codes))], **columns})


def make_triage_table(rows=3000, knowing=(0.85, 0.7, 0.6, 0.5, 0.3, 0.15), classes=4, seed=0):
    """Return a table of votes in words, and each row's true word."""
    codes, truth = sample_votes(make_confusion_matrices(knowing, classes, seed), rows, seed=seed)
    return make_vote_frame(codes, LEVELS), np.array(LEVELS)[truth]


def make_probability_table(rows, signals, classes=3, seed=0):
    """Return a table with columns named predictor:class, and the true classes."""
    rng = np.random.default_rng(seed)
    truth, columns = rng.integers(classes, size=rows), {}
    for j, signal in enumerate(signals):
        odds = np.exp(signal * np.eye(classes)[truth] + rng.standard_normal((rows, classes)))
        columns |= {f"m{j}:{LEVELS[k]}": odds[:, k] / odds.sum(1) for k in range(classes)}
    return pl.DataFrame({"id": [f"row{n}" for n in range(rows)], **columns}), np.array(LEVELS)[
        truth
    ]


def make_crowd_answers(items, workers, each, classes, seed=0):
    """Return a long table with `each` answers per item, the true classes, and competences."""
    rng = np.random.default_rng(seed)
    truth, competence = rng.integers(classes, size=items), rng.uniform(0, 0.9, workers)
    steps = rng.integers(1, workers // each, (items, 1)) * np.arange(each)
    worker_indices = (rng.integers(workers, size=(items, 1)) + steps) % workers
    guesses = rng.integers(classes, size=worker_indices.shape)
    votes = np.where(
        rng.random(worker_indices.shape) < competence[worker_indices], truth[:, None], guesses
    )
    answers = {
        "item": np.repeat(np.arange(items), each),
        "worker": worker_indices.ravel(),
        "answer": votes.ravel(),
    }
    return pl.DataFrame(answers), truth, competence


def compute_majority_accuracy(codes, truth):
    """Return the accuracy of the majority of `codes` (rows, M). Tied classes split the credit."""
    tally = (codes[:, :, None] == np.arange(truth.max() + 1)).sum(1)
    top = tally == tally.max(1, keepdims=True)
    return (top[np.arange(len(truth)), truth] / top.sum(1)).mean()
