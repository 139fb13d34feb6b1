"""A site's part of each row's joint score, with its noise.

All of it comes from secret functions, so asking again averages nothing away. What covers the votes
goes by the row's ID and its votes, and outlasts a refit. What blurs a second score goes by the part
and the weights too, and so is fresh whenever they change.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from zlib import crc32

import numpy as np
import polars as pl

from suel.arrays import Bools, Floats, Ints
from suel.tables.table import BLOCK_CELLS, Table
from suel_client.context import StudyContext
from suel_client.privacy.cover import Cover
from suel_client.storage.checksums import hash_ids
from suel_client.storage.ledger import ScoreRelease
from suel_client.study.joint.combining import Own
from suel_proto.mpc.prf import AesPrf

# The ledger keeps a part to this step. Scores have a variance near 1.
STEP = 2.0**-10
# Parts that differ by less than this get the same noise.
FINE = 2.0**-22
# Enough that a score's last digits show neither its terms nor a factor that it is a multiple of.
DITHER = 2.0**-12


@dataclass(frozen=True)
class Parts:
    """For each of the site's rows that take part. A part has a column for each class, or one.

    scored     whether it has a score here
    plain      the site's part
    covered    the part that it adds, with noise
    dither     a little more, which goes by that part alone, so that equal rows tie
    again      whether it has had another part here before
    first      those of the rows that the ledger does not know yet
    """

    scored: Bools
    plain: Floats
    covered: Floats
    dither: Floats
    again: Bools
    first: ScoreRelease

    @classmethod
    def of(cls, site: StudyContext, own: Own, used: Bools, cover: Cover, me: int) -> Parts:
        assert site.dataset
        ids, width = _hashed(site.dataset.matching_ids, used), own.plain.shape[1]
        summed = own.plain @ np.arange(1, width + 1)
        release = ScoreRelease(own.digest, ids, np.rint(summed / STEP).astype(np.int64))
        seen, again = _compared(release, site.ledger.iter_releases())
        if site.terms.fold_ids:  # An earlier study may not have folded them.
            spelled = replace(release, ids=_hashed(site.dataset.ids, used))
            again |= _compared(spelled, site.ledger.iter_releases())[1]
        pieces = np.array_split(own.present, 1 + own.present.size // BLOCK_CELLS)
        variances = np.concatenate([cover.variances(me, present) for present in pieces])
        deviation, fresh = np.sqrt(variances) * np.maximum(own.stretch, 1), cover.fresh(again)
        covered, dither = own.capped.copy(), np.empty(own.plain.shape)
        here, raw = cover.site == me, site.dataset.table
        if deviation.any():
            marks = _marks(raw, np.repeat(cover.votes[here], width))[used]
            weights = dict(zip(raw.predictor_names, cover.weights[here], strict=True))
        for at, part in enumerate(covered.T):
            key = site.ledger.get_or_create_noise_key() + bytes(at)
            if deviation.any():
                part += deviation * _along(weights, key, ids, marks)
            if fresh.any():
                part += fresh * _draws(AesPrf(key, own.digest), ids, _fine(summed))
            dither[:, at] = DITHER * _draws(AesPrf(key, "dither"), 0 * ids, _fine(part))
        return cls(
            own.scored,
            own.plain,
            covered,
            dither,
            again,
            release.select_rows(~seen),
        )


def _compared(now: ScoreRelease, earlier: Iterable[ScoreRelease]) -> tuple[Bools, Bools]:
    """The rows that have been released before, and those whose first release was another."""
    seen, again = np.zeros((2, len(now.ids)), bool)
    order = None
    for before in earlier if len(now.ids) else ():
        order = np.argsort(now.ids) if order is None else order
        ours = order[now.ids.searchsorted(before.ids, sorter=order) % len(order)]
        first = (now.ids[ours] == before.ids) & ~seen[ours]
        ours, parts = ours[first], before.parts[first]
        seen[ours], again[ours] = True, (now.parts[ours] != parts) | (now.weights != before.weights)
    return seen, again


def _hashed(ids: pl.Series | None, used: Bools) -> Ints:
    assert ids is not None
    return hash_ids(ids.filter(used), 1)[:, 0].view(np.int64)


def _marks(table: Table, votes: Bools) -> Ints:
    """A number for each row's raw votes, in any order of columns."""
    factors = np.array([crc32(name.encode()) | 1 for name in table.names]) * votes
    marks = table.iter_mapped_blocks(
        lambda x: (np.nan_to_num(x + 0.0, nan=np.pi).view(np.int64) >> 24) @ factors
    )
    return np.concatenate(list(marks)).astype(np.int64)


def _along(weights: Mapping[str, float], key: bytes, ids: Ints, marks: Ints) -> Floats:
    """Draws that turn with the weights. Fixed ones would cancel between a fit and its reverse."""
    direction = np.array(list(weights.values())) + 1e-12
    draws = (_draws(AesPrf(key, f"cover {name}"), ids, marks) for name in weights)
    return reduce(add, map(np.multiply, direction / np.linalg.norm(direction), draws, strict=True))


def _fine(values: Floats) -> Ints:
    return np.rint(values / FINE).astype(np.int64)


def _draws(function: AesPrf, first: Ints, second: Ints) -> Floats:
    """Close to normal: each is the sum of eight uniform numbers."""
    blocks = function(np.column_stack([first, second]).view(np.uint64))
    draws: Floats = (blocks.view("<u2").sum(1) / 2**16 - 4) / np.sqrt(8 / 12)
    return draws
