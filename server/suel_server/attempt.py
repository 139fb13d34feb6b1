"""The coordinator's side of one attempt, from the key exchange to broadcasting the model."""

import asyncio
from collections.abc import AsyncIterator, Sequence

import numpy as np

from suel.arrays import Floats, Ints
from suel.constants import METHODS
from suel.errors import RefusedError
from suel.model.study import StudyRecord
from suel.tables.table import Table
from suel_proto.config.study_config import StudyConfig
from suel_proto.mpc import field
from suel_proto.mpc.prf import AesCtrPrg
from suel_proto.overlaps import build_cross_site_mask
from suel_proto.tasks import gather_or_cancel
from suel_proto.transport import messages
from suel_proto.transport.link import Link
from suel_proto.transport.messages import MAX_MOMENTS_BYTES
from suel_proto.v1.payloads_pb2 import FitRequest, Multiplication, Request
from suel_server.fitting import FitExecutor

# The most cells that the coordinator keeps in memory for a method that needs the rows themselves.
MAX_VOTES = 20_000_000
# One each for the overlaps of sites, the overlaps of columns, and the cross-products.
MAX_MULTIPLICATIONS = 3
MAX_PRIME_COUNT = 3
# Size limits for one party's key offer, and for one key confirmation tag.
MAX_OFFER_BYTES = 256
MAX_TAG_BYTES = 64


async def run_attempt(
    link: Link,
    name: str,
    parties: Sequence[str],
    terms: StudyConfig,
    fit_executor: FitExecutor,
) -> bytes:
    """Run the coordinator's side of one attempt at the study `name` with `parties`.

    Returns the model's JSON once every party has saved its result, or b"" for a batch of new rows,
    which needs no fit.
    """
    await _relay_handshake(link, parties)
    model_json = b""
    if not terms.scores_new_rows:
        request = await _serve_until_fit_request(link, parties, terms)
        votes = None
        if METHODS[terms.method].requires_rows:
            votes = await _receive_vote_table(link, parties, terms, request)
        study = _build_study_record(name, parties, terms)
        model_json = await fit_executor.fit_model(terms, request, votes, study)
        await _broadcast_message(link, parties, "model", model_json)
    await _receive_from_all(link, parties, "saved", 0)
    return model_json


async def _broadcast_message(link: Link, parties: Sequence[str], step: str, data: bytes) -> None:
    """Send `data` to all `parties` concurrently, under the label `step`."""
    await gather_or_cancel(*(link.send_message(party, step, data) for party in parties))


async def _receive_from_all(
    link: Link, parties: Sequence[str], step: str, max_bytes: int
) -> list[bytes]:
    """Return the next message, of at most `max_bytes`, from each of `parties` in order."""
    return await gather_or_cancel(
        *(link.receive_message(party, step, max_bytes) for party in parties)
    )


def _build_study_record(name: str, parties: Sequence[str], terms: StudyConfig) -> StudyRecord:
    """Return the record of the study `name` that goes in the coordinator's copy of the model."""
    return StudyRecord(
        name=name,
        participants=list(parties),
        terms=terms.model_dump(mode="json"),
        disclosed=[],
        held_back={},
    )


async def _relay_handshake(link: Link, parties: Sequence[str]) -> None:
    """Broadcast all parties' key offers, then forward each confirmation tag to its addressee."""
    offers = await _receive_from_all(link, parties, "offer", MAX_OFFER_BYTES)
    await _broadcast_message(link, parties, "offers", messages.encode_bundle(*offers))
    bundles = await _receive_from_all(link, parties, "tags", MAX_TAG_BYTES * len(parties))
    tags_by_sender = [messages.decode_bundle(bundle, len(parties)) for bundle in bundles]
    tags_by_receiver = zip(*tags_by_sender, strict=True)
    for party, tags in zip(parties, tags_by_receiver, strict=True):
        await link.send_message(party, "tags", messages.encode_bundle(*tags))


async def _serve_until_fit_request(
    link: Link, parties: Sequence[str], terms: StudyConfig
) -> FitRequest:
    """Serve the first party's multiplication requests, and return the fit request that follows.

    Multiplications are allowed only with `privacy="scores"`, where the coordinator may see scores.
    """
    max_request_count = 1 + MAX_MULTIPLICATIONS if terms.privacy == "scores" else 1
    for _ in range(max_request_count):
        data = await link.receive_message(parties[0], "request", MAX_MOMENTS_BYTES)
        request = messages.parse_message(Request, data)
        if request.HasField("fit_request"):
            return request.fit_request
        if terms.privacy == "scores":
            await _serve_multiplication(link, parties, request.multiplication)
    raise messages.build_malformed_error("a request that has no place here")


async def _serve_multiplication(
    link: Link, parties: Sequence[str], request: Multiplication
) -> None:
    """Compute the cross-site products of the senders' columns, and send each an additive share.

    Each share is uniformly random, so only what the sites later sum is revealed.
    """
    senders = _list_senders(parties, request.widths)
    column_count = sum(request.widths)
    max_column_count = messages.MAX_STUDY_PREDICTORS + len(parties)
    if not (0 < request.primes <= MAX_PRIME_COUNT and column_count <= max_column_count):
        raise messages.build_malformed_error("a layout that does not match the study")
    gram = np.zeros((column_count, column_count), np.int64)
    async for block in _receive_score_blocks(link, senders):
        gram += await asyncio.to_thread(compute_integer_gram, block)
    # Every sender but the first gets a random share, and the first gets the remainder.
    remainder = field.encode_integers(gram[build_cross_site_mask(request.widths)], request.primes)
    prg = AesCtrPrg.from_random_key()
    for party, _ in senders[1:]:
        secret_share = field.sample_uniform(prg, remainder.shape)
        remainder = field.reduce_in_place(
            remainder + field.get_primes(request.primes) - secret_share
        )
        await link.send_message(party, "term", field.to_bytes(secret_share))
    await link.send_message(senders[0][0], "term", field.to_bytes(remainder))


def compute_integer_gram(block: Floats) -> Ints:
    """Return the exact Gram matrix `block.T @ block` as int64, so row order cannot affect it.

    `block` has shape (row_count, column_count), and holds integers below 2³² as floats.
    """

    def multiply_transposed(left: Floats, right: Floats) -> Ints:
        """Return `left.T @ right`, computed in float64, as int64."""
        product: Ints = (left.T @ right).astype(np.int64)
        return product

    with np.errstate(invalid="ignore", over="ignore"):
        if np.square(block).sum(0).max() < 2**53:
            return multiply_transposed(block, block)
        # The sums would lose precision in float64, so multiply 16-bit halves.
        high, low = np.divmod(block, 1 << 16)
        cross_products = multiply_transposed(high, low)
        return (
            (multiply_transposed(high, high) << 32)
            + ((cross_products + cross_products.T) << 16)
            + multiply_transposed(low, low)
        )


async def _receive_vote_table(
    link: Link, parties: Sequence[str], terms: StudyConfig, request: FitRequest
) -> Table:
    """Receive all sites' votes into one in-memory table with the predictors that `request` names.

    Raises RefusedError if there are more than `MAX_VOTES`.
    """
    names = messages.validate_predictor_names(list(request.names))
    senders = _list_senders(parties, request.widths)
    # Each group sends complete rows: one site in a row split, and all together in a column split.
    groups = [[sender] for sender in senders] if terms.split == "rows" else [senders]
    blocks = []
    vote_count = 0
    for group in groups:
        if sum(column_count for _, column_count in group) != len(names):
            raise messages.build_malformed_error("a layout that does not match the study")
        async for block in _receive_score_blocks(link, group):
            blocks.append(block)
            vote_count += block.size
            if vote_count > MAX_VOTES:
                raise RefusedError(
                    f"The {terms.method} method takes at most {MAX_VOTES:,} votes in a study. "
                    "Choose another method."
                )
    if terms.match == "any" and blocks:
        # Each attempt sends the rows in another order, which would change the fit's float sums.
        votes = np.vstack(blocks)
        blocks = [votes[np.lexsort(votes.T)]]
    return Table(names, lambda: iter(blocks))


def _list_senders(parties: Sequence[str], column_counts: Sequence[int]) -> list[tuple[str, int]]:
    """Return (party, column count) for each of `parties` with a nonzero `column_counts` entry."""
    if len(column_counts) != len(parties) or not any(column_counts):
        raise messages.build_malformed_error("a layout that does not match the study")
    return [
        (party, column_count)
        for party, column_count in zip(parties, column_counts, strict=True)
        if column_count
    ]


async def _receive_score_blocks(
    link: Link, senders: list[tuple[str, int]]
) -> AsyncIterator[Floats]:
    """Yield blocks of rows with the columns of all `senders` side by side, until an empty one.

    `senders` holds (party, column count) pairs.
    """
    while True:
        blocks = []
        for party, column_count in senders:
            data = await link.receive_message(party, "scores", MAX_MOMENTS_BYTES)
            blocks.append(messages.floats_from_bytes(data, column_count))
        if len({len(block) for block in blocks}) > 1:
            raise messages.build_malformed_error("a block of scores with other rows than the rest")
        if not len(blocks[0]):
            return
        yield np.hstack(blocks)
