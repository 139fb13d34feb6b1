"""Joint scores, on shares: a recipient gets one number for each row that it holds.

How many sites have scores for a row stays secret. One function of that count drops a sum that rests
on too few, and another stretches the others' parts over the sites that are absent.
"""

from asyncio import to_thread
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import add

import numpy as np

from suel.arrays import Bools, Floats, Ints
from suel.binary.model import Model
from suel.formatting import format_names
from suel.methods.missing_values import compute_missing_value_scale
from suel.model.base import EnsembleModel
from suel.model.study import StudyRecord
from suel.multiclass.model import ClassModel
from suel.tables.table import Table
from suel.transforms.drift import classify_partial_score
from suel_client.context import StudyInputError, compute_weights_digest
from suel_client.disclosure_specs import AGREEMENT, CONTRIBUTIONS, JOINT_SCORES
from suel_client.privacy.cover import Cover
from suel_client.privacy.egress import EgressGuard
from suel_client.study.alignment import RowAlignment
from suel_client.study.joint.combining import Classes, Scores
from suel_client.study.joint.parts import Parts
from suel_proto.config.study_config import StudyConfig
from suel_proto.mpc import field
from suel_proto.mpc.comparison import evaluate_lookup_tables
from suel_proto.mpc.secret_array import CHUNK_LENGTH, ComputeParties
from suel_proto.transport import messages
from suel_proto.v1.payloads_pb2 import Manifest

# Parts and factors are shared as whole numbers of these sizes. Two primes then hold the sum of all
# sites' parts, each of which stops at LARGEST.
PART_UNIT, FACTOR_UNIT, LARGEST = 1 << 19, 1 << 8, 100.0
# Only this many deviations of a part are stretched, since one that is plainly at its limit would
# show the factor, and so the count.
STRETCHED = 3.0
# About this much of a score's variance is beyond what a site's own columns foretell. Where rows
# are ranked beside some that rest on those alone, a noisy score leans on them too.
UNFORESEEN = 1 / 3


async def joint_scores(
    gate: EgressGuard,
    model: EnsembleModel,
    study: StudyRecord,
    z: Table,
    placement: RowAlignment,
    sites: Sequence[str],
) -> tuple[Floats | None, StudyRecord]:
    """A recipient's scores for the rows of its table, and the record of how they were made.

    `z` is the site's whole table. A row that gets no joint score is scored from that alone.
    """
    gate.progress("adding joint scores", None)
    site, recipients, used = gate.site, gate.terms.recipients or sites, placement.row_indices >= 0
    # A coordinator that does not see the scores anyway could get fresh noise by nudging these.
    if not gate.terms.scores_new_rows and gate.terms.privacy == "secure":
        gate.pin_digest("weights", compute_weights_digest(model).encode())
    assert isinstance(model, Model | ClassModel)
    kind = Scores(model) if isinstance(model, Model) else Classes(model)
    cover, adding, rows = await _cover(
        gate, model, kind, study, z.predictor_names, placement.row_count
    )
    dealt, at, parts = np.zeros((4, rows, kind.width), np.int64), placement.row_indices[used], None
    dealt[3, at] = 1
    if z.names:
        me, own = (
            adding.index(gate.me),
            await to_thread(kind.own, placement.filter_matched_rows(z), cover.weights),
        )
        parts, weights = (
            await to_thread(Parts.of, site, own, used, cover, me),
            cover.weights * (cover.site == me),
        )
        dealt[:3, at] = _whole(
            parts, STRETCHED * max(weights @ cover.correlation @ weights, 0) ** 0.5
        )
        await to_thread(site.ledger.record_release, site.ledger_key, gate.attempt_id, parts.first)
    dealers = [party for party in sites if party in (*adding, *recipients)]
    factors = _factors(gate.terms, kind, len(adding))
    whole = await _on_shares(gate, dealt.reshape(4, -1), dealers, recipients, factors)
    again = bool(parts and parts.again.any())
    study = replace(study, noise=round(cover.deviation(again=again), 3), withheld=[])

    joint = whole.reshape(rows, kind.width)[at] / (PART_UNIT * FACTOR_UNIT)
    enough, plain, judged = joint.any(1), np.zeros(joint.shape), np.zeros(len(joint), bool)
    if parts:  # It has no need of noise against itself.
        joint += parts.plain - parts.covered
        plain, judged = parts.plain, enough & parts.scored
    if site.model and isinstance(model, Model):
        await _check_agreement(gate, model, study, plain[judged, 0], joint[judged, 0])
    if gate.me not in recipients:
        return None, study
    scores = np.full((len(used), kind.width), np.nan)
    scores[np.flatnonzero(used)[enough]] = joint[enough]
    if ((thin := np.isnan(scores)).any() or gate.terms.allows_missing_rows) and z.names:
        guess, noise = await to_thread(kind.alone, z), cover.deviation(again=False) ** 2
        doubt = (
            noise / (noise + UNFORESEEN) * (gate.terms.allows_missing_rows and not model.classes)
        )
        scores = np.where(thin, guess, scores + doubt * np.nan_to_num(guess - scores))
    return kind.finished(scores), replace(study, withheld=_notes(thin[:, 0], gate.terms))


async def _cover(
    gate: EgressGuard,
    model: EnsembleModel,
    kind: Scores | Classes,
    study: StudyRecord,
    names: Sequence[str],
    rows: int,
) -> tuple[Cover, list[str], int]:
    """What covers the parts, the sites that add one, and the study's number of rows."""
    mine = Manifest(names=names, discrete=study.discrete, rows=rows).SerializeToString()
    shown = await gate.open_channel(CONTRIBUTIONS).all_gather(mine)
    manifests = {party: messages.parse_message(Manifest, shown[party]) for party in shown}
    most = max(manifest.rows for manifest in manifests.values())
    if not (most == rows if gate.site.dataset else 0 < most <= messages.MAX_ROWS):
        raise messages.build_malformed_error("another number of rows")
    adding = [party for party, manifest in manifests.items() if manifest.names]
    site = {name: at for at, party in enumerate(adding) for name in manifests[party].names}
    if site.keys() != model.weights.keys():
        raise StudyInputError(
            "Some of the model's predictors are absent. Every site of the first study has to take "
            "part. With --match any, one that has none of these rows needs no table."
        )
    discrete = {name for manifest in manifests.values() for name in manifest.discrete}
    sites = np.array([site[name] for name in model.weights])
    votes = np.array([name in discrete for name in model.weights])
    return (
        Cover(gate.terms, kind.weights, model.correlation, sites, votes, kind.step).cheapest(),
        adding,
        most,
    )


def _whole(parts: Parts, stretched: float) -> Ints:
    """(3, rows, D): whether there is a score, the noisy part, and what of it may be stretched."""
    noisy = parts.covered.clip(-LARGEST, LARGEST)
    full = (noisy + parts.dither) * FACTOR_UNIT
    both = np.rint(PART_UNIT * np.array([full, noisy.clip(-stretched, stretched)]))
    return np.array([np.broadcast_to(parts.scored[:, np.newaxis], noisy.shape), *both], np.int64)


def _factors(terms: StudyConfig, kind: Scores | Classes, sites: int) -> tuple[list[int], list[int]]:
    """For each count of sites: whether the sum is kept, and how much more of the others' is added.

    Whoever knows how a stretched part has changed between two scores can read off its factor. So a
    recipient's own is never stretched, and none is where it may have a partner.
    """
    counts = np.arange(sites + 1)
    parts = kind.gaps if terms.allows_missing_rows and terms.collusion_threshold < 2 else None
    enough = counts >= terms.min_sites
    beyond = (
        compute_missing_value_scale(np.outer(counts / sites, np.ones(len(kind.weights))), parts) - 1
    )
    whole = np.rint(FACTOR_UNIT * enough * beyond * counts / np.maximum(counts - 1, 1))
    return enough.astype(np.int64).tolist(), whole.astype(np.int64).tolist()


async def _on_shares(
    gate: EgressGuard,
    dealt: Ints,
    dealers: Sequence[str],
    recipients: Sequence[str],
    factors: Sequence[Sequence[int]],
) -> Ints:
    """The last row of `dealt` says which rows a recipient holds. It gets 0 for the others."""
    holders = ComputeParties(gate.open_channel(JOINT_SCORES), gate.terms.matching_parties, 2)
    joint = np.zeros(dealt.shape[1], np.int64)
    for start in range(0, len(joint), CHUNK_LENGTH):
        gate.progress("adding joint scores", start / len(joint))
        piece, own = slice(start, start + CHUNK_LENGTH), dealt[:, start : start + CHUNK_LENGTH]
        if not gate.terms.allows_missing_rows:
            sums = await holders.share_sum(
                field.encode_integers(own[:2].ravel(), 2), dealers, own[:2].shape
            )
            (kept,) = await evaluate_lookup_tables(sums[0], factors[:1])
            joint[piece] = await (kept * sums[1]).reveal_values(recipients)
            continue
        shares = await holders.share_inputs(
            field.encode_integers(own.ravel(), 2), dealers, own.shape
        )
        sums = reduce(add, shares)
        # A recipient counts as a site even if it has no score, or it could move the count.
        shifted = [[*each[1:], 0] for each in factors]
        kept, beyond, *unscored = await evaluate_lookup_tables(sums[0], [*factors, *shifted])
        whole, without = [
            await (first * sums[1] + second * sums[2]).reduce_degree()
            for first, second in [(kept, beyond), unscored]
        ]
        for recipient in recipients:
            scored, _, part, holds = (shares[dealers.index(recipient)][row] for row in range(4))
            score = scored * whole + (holds - scored) * without - beyond * part
            joint[piece] += await score.reveal_values([recipient])
    return joint


def _notes(thin: Bools, terms: StudyConfig) -> list[str]:
    cause = (
        "They are not at every site. With --match any, fewer sites would do."
        if terms.match == "intersect"
        else f"Under {terms.min_sites} sites add to them, so a joint score would show one site's "
        "part. All sites may agree to lower the term `limits.min_sites`."
    )
    note = (
        f"{thin.sum():,} of {len(thin):,} rows are scored from the site's own columns alone. "
        "Those scores are less accurate, and a threshold finds fewer of the positives among them. "
        + cause
    )
    return [note] if thin.any() else []


async def _check_agreement(
    gate: EgressGuard, model: Model, study: StudyRecord, own: Floats, joint: Floats
) -> None:
    """A site that has turned all its columns round sees nothing amiss in its own table.

    Its part then runs against the rest of the joint score, which a recipient can work out.
    """
    weights = np.array(list(model.weights.values()))
    here = np.array([name in study.columns for name in model.weights])
    sides = np.array([weights * here, weights * ~here])
    (ours, shared), (_, theirs) = sides @ (model.correlation * model.counts / model.rows) @ sides.T
    mine = ""
    if min(ours, theirs) > 0 and not gate.site.allow_drift:
        expected, noise = shared / (ours * theirs) ** 0.5, model.diagnostics.noise
        mine = classify_partial_score(own / ours**0.5, (joint - own) / theirs**0.5, expected, noise)
    shown = await gate.open_channel(AGREEMENT).all_gather(mine.ljust(16).encode())
    answers = {party: answer.strip() for party, answer in shown.items()}
    # Among rows of one class, no site agrees with the others, and none is at fault.
    faults = (b"opposed", b"unrelated") if b"agrees" in answers.values() else (b"opposed",)
    if found := [party for party, answer in answers.items() if answer in faults]:
        names = [name for name in model.weights if model.sources.get(name) in found]
        raise StudyInputError(
            f"The scores of {format_names(names) or 'the predictors'} at {' or '.join(found)} run "
            "against the other sites', as if reversed or under the wrong IDs, so no joint score "
            "was kept. Correct them, and have all sites join again. If they are right, join with "
            "--allow-drift there."
        )
