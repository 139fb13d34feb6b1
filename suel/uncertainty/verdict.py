"""Turns diagnostics and performance estimates into a graded verdict in plain language."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from suel.formatting import format_count, format_names
from suel.uncertainty.diagnostics import NEGLIGIBLE_NOISE_STD, Diagnostics
from suel.uncertainty.performance import AucDifference, PerformanceEstimate

type Grade = Literal["good", "care", "poor"]

GRADES_WORST_FIRST = ("poor", "care", "good")
# Findings on other topics are indirect evidence of accuracy, which a measured ROC-AUC supersedes.
TOPICS_KEPT_WITH_LABELS = ("Noise", "Camps", "Blocks", "Gaps")
# A "good" verdict requires a ROC-AUC interval no wider than this.
MAX_CONCLUSIVE_WIDTH = 0.1

LOCAL_LABEL_ADVICE = "Label the rows that `suel suggest` picks, and fit again with --labels."
STUDY_LABEL_ADVICE = (
    "Have any sites label rows that they draw at random, and bring the labels to a study with a "
    "new name. A site that has scores can judge them on its own labels, with `suel evaluate`."
)


@dataclass(frozen=True)
class VerdictFinding:
    """Holds the grade and the user text for one `topic` of a fit, such as "Agreement"."""

    grade: Grade
    topic: str
    text: str


@dataclass(frozen=True)
class Verdict:
    """Holds a fit's overall grade, a one-sentence summary, a recommendation and the findings."""

    grade: Grade
    headline: str
    next_step: str
    findings: list[VerdictFinding]


def build_verdict(
    diagnostics: Diagnostics,
    top_predictor: str,
    group_count: int,
    performance: PerformanceEstimate | None,
    label_advice: str,
) -> Verdict:
    """Return the overall verdict on a fit. Only a ROC-AUC measured on labels can make it "good".

    Without a measured ROC-AUC, the findings are sorted from the worst grade to the best.

    Args:
        diagnostics: The fit's diagnostics.
        top_predictor: Name of the predictor that ranks first.
        group_count: The number of latent groups.
        performance: The estimate from labels, if there were any.
        label_advice: User text on how to obtain labels.
    """
    sign_finding = _assess_sign(diagnostics)
    findings = [
        _assess_agreement(diagnostics, top_predictor),
        sign_finding,
        _assess_independence(diagnostics, group_count),
        _assess_model_fit(diagnostics),
        *_assess_data_structure(diagnostics),
    ]
    if diagnostics.is_noise_dominated:
        findings = [sign_finding]
    if diagnostics.noise:
        findings.insert(0, _assess_noise(diagnostics))

    if performance and performance.roc_auc is not None:
        kept_findings = [
            replace(finding, grade="care") if finding.grade == "poor" else finding
            for finding in findings
            if finding.topic in TOPICS_KEPT_WITH_LABELS
        ]
        return build_verdict_from_labels(performance, kept_findings, label_advice)

    next_step = label_advice
    if performance and performance.withheld:
        next_step = f"{performance.withheld} {label_advice}"
    findings.sort(key=lambda finding: GRADES_WORST_FIRST.index(finding.grade))
    if findings[0].grade == "poor":
        return Verdict("poor", "Do not rely on this result yet.", next_step, findings)
    relation = "form two camps" if diagnostics.camps else "agree"
    headline = f"The predictors {relation}, but only labels can show whether the score is any good."
    return Verdict("care", headline, next_step, findings)


def build_verdict_from_labels(
    performance: PerformanceEstimate, other_findings: list[VerdictFinding], label_advice: str
) -> Verdict:
    """Return a verdict that is graded by the ROC-AUC interval of `performance`.

    The grade is "poor" if the interval reaches 0.5, "care" if it is wider than MAX_CONCLUSIVE_WIDTH
    or withheld, and otherwise "good". `other_findings` follow the comparisons with the baselines,
    and `label_advice` is user text on how to obtain more labels.
    """
    if performance.withheld:
        return Verdict("care", performance.withheld, label_advice, other_findings)
    lower, upper = performance.roc_auc_interval
    auc_text = f"its ROC-AUC is {performance.roc_auc:.2f} ({lower:.2f} to {upper:.2f})"
    prefix = f"By {format_count(performance.labels, 'label')},"
    findings = [
        _assess_auc_difference(baseline_name, difference)
        for baseline_name, difference in performance.versus.items()
    ]
    findings += other_findings

    if lower <= 0.5 and upper < 0.5 + MAX_CONCLUSIVE_WIDTH:
        headline = f"{prefix} the score is no better than chance: {auc_text}."
        next_step = "Check the directions (--lower, --higher), and that rows and labels line up."
        return Verdict("poor", headline, next_step, findings)
    if lower <= 0.5:
        headline = f"{prefix} the score may be no better than chance: {auc_text}."
        return Verdict("poor", headline, label_advice, findings)
    headline = f"{prefix} the score is better than chance: {auc_text}."
    if upper - lower > MAX_CONCLUSIVE_WIDTH:
        return Verdict("care", headline, f"More labels may narrow that. {label_advice}", findings)
    next_step = "Judge by the thresholds whether that serves your purpose."
    return Verdict("good", headline, next_step, findings)


def _assess_auc_difference(baseline_name: str, difference: AucDifference) -> VerdictFinding:
    """Return the finding on the score against a baseline: "good" if its ROC-AUC is clearly higher.

    "Clearly" means that the interval of `difference`, rounded to three decimals, is above 0.
    """
    lower, upper = difference.interval
    grade: Grade = "care"
    if round(lower, 3) > 0:
        grade = "good"
        relation = "beats"
    elif round(upper, 3) < 0:
        relation = "falls short of"
    else:
        relation = "is not clearly apart from"
    if baseline_name == "without labels":
        baseline_text = "its own fit without labels"
    else:
        baseline_text = f"the {baseline_name}"
    auc_text = f"{difference.roc_auc:+z.3f} in ROC-AUC ({lower:+z.3f} to {upper:+z.3f})"
    text = f"The score {relation} {baseline_text}: {auc_text}."
    return VerdictFinding(grade, baseline_name.capitalize(), text)


def _assess_data_structure(diagnostics: Diagnostics) -> Iterator[VerdictFinding]:
    """Yield a "care" finding for each structural problem that `diagnostics` flags.

    These are disagreeing clusters, disconnected blocks, informative missingness and thin overlap.
    """
    if diagnostics.camps:
        text = "{} agree with each other, and so do {}, but the two camps hardly do."
        yield VerdictFinding("care", "Camps", text.format(*map(format_names, diagnostics.camps)))
    if diagnostics.blocks:
        text = f"The predictors fall into {len(diagnostics.blocks):,} blocks that share no rows."
        yield VerdictFinding("care", "Blocks", text)
    if diagnostics.telling_gaps:
        text = f"The gaps of {format_names(diagnostics.telling_gaps)} are not there by chance."
        yield VerdictFinding("care", "Gaps", text)
    if diagnostics.thin_overlap:
        names_text = format_names(diagnostics.thin_overlap)
        text = f"Too few rows are shared with the others to be sure of {names_text}."
        yield VerdictFinding("care", "Overlap", text)


def _assess_noise(diagnostics: Diagnostics) -> VerdictFinding:
    """Return the finding on privacy noise: "good" if negligible, "poor" if it dominates the fit."""
    text = f"For privacy, each correlation has noise of about ±{diagnostics.noise:.2g}."
    shrinkage_text = f"the weights are {diagnostics.averaged:.0%} the plain average"
    if diagnostics.is_noise_dominated:
        text = f"{text} That drowns the ranking, and {shrinkage_text}."
        return VerdictFinding("poor", "Noise", text)
    if diagnostics.noise > NEGLIGIBLE_NOISE_STD:
        text = f"{text} That blurs the ranking, and {shrinkage_text}."
        return VerdictFinding("care", "Noise", text)
    return VerdictFinding("good", "Noise", f"{text} That is too little to matter.")


def _assess_agreement(diagnostics: Diagnostics, top_predictor: str) -> VerdictFinding:
    """Return the finding on agreement between predictors: "poor" if it is not beyond chance.

    It is "good" if at least three reliability intervals exclude 0. The text then says how certain
    the first rank of `top_predictor` is.
    """
    if not diagnostics.agreement:
        text = "The predictors hardly agree, so there is little to learn from them without labels."
        if diagnostics.few_rows:
            text = "There are too few rows to tell whether the predictors agree."
        return VerdictFinding("poor", "Agreement", text)

    intervals = diagnostics.reliability_interval.values()
    significant_count = sum(lower * upper > 0 for lower, upper in intervals)
    if significant_count < 3:
        text = "The predictors agree beyond chance, but it is not clear which of them are reliable."
        return VerdictFinding("care", "Agreement", text)

    predictor_count = len(diagnostics.rank_interval)
    quantifier = "All" if significant_count == predictor_count else f"{significant_count:,} of the"
    _, worst_rank = diagnostics.rank_interval[top_predictor]
    if worst_rank > 1:
        rank_text = f"though its true rank could be as low as {worst_rank:,}"
    else:
        rank_text = "by a clear margin"
    text = (
        f"{quantifier} {predictor_count:,} predictors clearly follow a common signal, which need "
        f"not be the outcome. {format_names([top_predictor])} agrees with it most, {rank_text}."
    )
    return VerdictFinding("good", "Agreement", text)


def _assess_sign(diagnostics: Diagnostics) -> VerdictFinding:
    """Return the finding on whether high scores mean positive: "poor" if the sign is doubtful."""
    if diagnostics.doubtful_sign:
        text = (
            "It is a close call whether a high score means yes or no. Declare the direction of a "
            "predictor that you trust (--higher or --lower), or give a few labels."
        )
        return VerdictFinding("poor", "Direction", text)
    text = "A high score means yes, unless the predictors as a whole point the other way."
    return VerdictFinding("good", "Direction", text)


def _assess_independence(diagnostics: Diagnostics, group_count: int) -> VerdictFinding:
    """Return the finding on whether `group_count` latent groups make reliability identifiable."""
    groups_text = format_count(group_count, "group")
    if diagnostics.identifiable:
        text = f"The predictors fall into {groups_text}, enough to check each against the others."
        return VerdictFinding("good", "Independence", text)
    text = (
        f"There are too few independent predictors ({groups_text}) to tell accuracy from shared "
        "errors. Add predictors of other kinds, or give labels."
    )
    return VerdictFinding("care", "Independence", text)


def _assess_model_fit(diagnostics: Diagnostics) -> VerdictFinding:
    """Return the finding on the goodness-of-fit test: "good" if it passed, otherwise "care"."""
    if diagnostics.model_fits is None:
        cause = "is too much noise" if diagnostics.noise else "are too few predictors or rows"
        return VerdictFinding("care", "Model fit", f"There {cause} to test it.")
    if diagnostics.model_fits:
        text = "One outcome and the groups explain the correlations, to within sampling noise."
        return VerdictFinding("good", "Model fit", text)
    text = (
        "The predictors share errors that their groups do not explain. That is usual for real "
        "predictors, and it means that a popular one can look better than it is."
    )
    return VerdictFinding("care", "Model fit", text)
