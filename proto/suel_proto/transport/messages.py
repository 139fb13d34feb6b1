"""Conversion between wire messages and suel's types, with validation of whatever a peer sent.

M is the number of predictors, and K is the number of classes.
"""

from math import prod

import numpy as np
from google.protobuf.message import DecodeError, Message

from suel.arrays import Floats, Ints
from suel.errors import InputError, PeerError, RefusedError, SuelError
from suel.multiclass.cooccurrence import CooccurrenceCounts
from suel.statistics.moments import ClassMeanDifference, Moments
from suel_proto.v1 import coordinator_pb2 as wire
from suel_proto.v1 import payloads_pb2 as payloads

PROTOCOL_VERSION = 6
# The coordinator's name as a peer, which no site can have.
COORDINATOR = ""
MAX_ROWS = 1_000_000_000
MAX_REASON_LENGTH = 2_000
MAX_STUDY_PREDICTORS = 2_000
# Enough for the moments of that many predictors, or for a chunk of their scores.
MAX_MOMENTS_BYTES = 72 << 20
# Enough for a model, or for the hashes of 30 million common IDs.
MAX_PAYLOAD_BYTES = 1 << 30
# Upper bounds on the floats that a peer may send, which keep later arithmetic finite.
MAX_MAGNITUDE = 1e100
MAX_MEAN_DIFFERENCE = 1e12

_IMPOSSIBLE_SUMS = "numbers that add up to impossible counts or products"


def build_malformed_error(description: str) -> PeerError:
    """Return a PeerError that says a party sent `description`, a noun phrase for invalid data."""
    return PeerError(f"A party sent {description}. Check that all run the same version of suel.")


def parse_message[M: Message](message_type: type[M], data: bytes) -> M:
    """Parse `data` as a protobuf `message_type`, or raise PeerError if it is malformed."""
    try:
        return message_type.FromString(data)
    except DecodeError:
        raise build_malformed_error(f"an unreadable {message_type.__name__}") from None


def encode_bundle(*parts: bytes) -> bytes:
    """Serialize `parts` as one Bundle message."""
    return payloads.Bundle(parts=parts).SerializeToString()


def decode_bundle(data: bytes, part_count: int) -> list[bytes]:
    """Return the parts of the Bundle in `data`, or raise PeerError unless it has `part_count`."""
    parts = list(parse_message(payloads.Bundle, data).parts)
    if len(parts) != part_count:
        raise build_malformed_error("a bundle with the wrong number of parts")
    return parts


def encode_failure(error: SuelError) -> wire.Failure:
    """Return a Failure message with the exit code and the truncated text of `error`."""
    kind = wire.FailureKind.ValueType(error.exit_code)
    return wire.Failure(kind=kind, reason=str(error)[:MAX_REASON_LENGTH])


def decode_failure(failure: wire.Failure) -> SuelError:
    """Return the exception that a peer's `failure` describes, marked as relayed."""
    error_types = {wire.FAILURE_KIND_INPUT: InputError, wire.FAILURE_KIND_REFUSED: RefusedError}
    error_type = error_types.get(failure.kind, PeerError)
    error: SuelError = error_type(sanitize_peer_text(failure.reason))
    error.is_relayed = True
    return error


def sanitize_peer_text(text: str) -> str:
    """Truncate a peer's `text` and blank its unprintable characters, for a terminal or a log."""
    return "".join(char if char.isprintable() else " " for char in text[:MAX_REASON_LENGTH])


def floats_to_bytes(values: Floats) -> bytes:
    """Serialize `values` as little-endian float64, in row-major order."""
    return values.astype("<f8", copy=False).tobytes()


def floats_from_bytes(data: bytes, column_count: int) -> Floats:
    """Deserialize little-endian float64 `data` as a (rows, `column_count`) array.

    NaN is allowed, and means a missing score. Raises PeerError if `data` is not a whole number of
    rows, or if a value exceeds MAX_MAGNITUDE.
    """
    row_bytes = 8 * column_count
    row_count = len(data) // row_bytes if row_bytes else 0
    if len(data) != row_count * row_bytes:
        raise build_malformed_error("an array of the wrong size")
    values = np.frombuffer(data, "<f8").reshape(row_count, column_count)
    if (np.abs(values) > MAX_MAGNITUDE).any():
        raise build_malformed_error("impossible numbers")
    return values


def encode_moments(moments: Moments) -> payloads.Moments:
    """Convert `moments` to their protobuf message, making the products exactly symmetric."""
    difference = moments.class_mean_difference
    return payloads.Moments(
        names=moments.names,
        rows=moments.row_count,
        counts=moments.counts.astype("<i8").tobytes(),
        products=floats_to_bytes((moments.products + moments.products.T) / 2),
        marginals=floats_to_bytes(moments.higher_power_sums),
        noise=moments.noise,
        class_mean_difference=_encode_class_mean_difference(difference) if difference else None,
    )


def decode_moments(message: payloads.Moments) -> Moments:
    """Convert a peer's `message` to Moments, or raise PeerError if it is invalid."""
    names = validate_predictor_names(list(message.names))
    predictor_count = len(names)
    matrix_bytes = 8 * predictor_count**2
    sizes = [len(message.counts), len(message.products), len(message.marginals)]
    if sizes != [matrix_bytes, matrix_bytes, 16 * predictor_count]:
        raise build_malformed_error("moments of the wrong size")
    counts = np.frombuffer(message.counts, "<i8").reshape(predictor_count, predictor_count)
    products = floats_from_bytes(message.products, predictor_count)
    power_sums = floats_from_bytes(message.marginals, predictor_count).reshape(2, predictor_count)
    difference = None
    if message.HasField("class_mean_difference"):
        difference = _decode_class_mean_difference(message.class_mean_difference, predictor_count)
    return validate_moments(
        Moments(names, message.rows, counts, products, power_sums, message.noise, difference)
    )


def _encode_class_mean_difference(difference: ClassMeanDifference) -> payloads.ClassMeanDifference:
    """Convert `difference` to its protobuf message."""
    return payloads.ClassMeanDifference(
        positives=difference.positive_count,
        negatives=difference.negative_count,
        difference=floats_to_bytes(difference.difference),
        noise=difference.noise_std,
    )


def _decode_class_mean_difference(
    message: payloads.ClassMeanDifference, predictor_count: int
) -> ClassMeanDifference:
    """Convert a peer's `message` about `predictor_count` predictors to a ClassMeanDifference.

    Raises PeerError if its size or values are impossible.
    """
    difference = floats_from_bytes(message.difference, 1).ravel()
    has_both_classes = message.positives and message.negatives
    is_valid = (
        len(difference) == predictor_count
        and (np.abs(difference) < MAX_MEAN_DIFFERENCE).all()
        and 0 <= message.noise < MAX_MEAN_DIFFERENCE
        and (has_both_classes or not difference.any())
    )
    if not is_valid:
        raise build_malformed_error("an impossible contrast of the labels")
    return ClassMeanDifference(message.positives, message.negatives, difference, message.noise)


def encode_cooccurrence_counts(counts: CooccurrenceCounts) -> payloads.CooccurrenceCounts:
    """Convert the multiclass statistics `counts` to their protobuf message."""
    return payloads.CooccurrenceCounts(
        rows=counts.row_count,
        products=floats_to_bytes(counts.products),
        noise=counts.noise_std,
        labelled=b"" if counts.label_counts is None else floats_to_bytes(counts.label_counts),
    )


def decode_cooccurrence_counts(
    message: payloads.CooccurrenceCounts, names: list[str], class_count: int
) -> CooccurrenceCounts:
    """Convert a peer's `message` to counts for the predictors `names` and `class_count` classes.

    Raises PeerError if an array has the wrong size or a count is negative.
    """
    products = floats_from_bytes(message.products, 1)
    label_counts = floats_from_bytes(message.labelled, 1)
    products_shape = (len(names), class_count, len(names), class_count)
    labels_shape = (len(names), class_count, class_count)
    if len(products) != prod(products_shape) or len(label_counts) not in (0, prod(labels_shape)):
        raise build_malformed_error("answers of the wrong size")
    is_non_negative = (products >= 0).all() and (label_counts >= 0).all()
    if not (is_non_negative and 0 <= message.noise < MAX_MAGNITUDE):
        raise build_malformed_error(_IMPOSSIBLE_SUMS)
    return CooccurrenceCounts(
        validate_predictor_names(names),
        message.rows,
        products.reshape(products_shape),
        message.noise,
        label_counts.reshape(labels_shape) if len(label_counts) else None,
    )


def validate_moments(moments: Moments) -> Moments:
    """Return `moments` unchanged, or raise PeerError if no table could have produced them.

    A corrupted secret share gives such moments.
    """
    validate_counts(moments.counts, moments.row_count)
    squares = np.diag(moments.products)
    if not (
        (moments.products == moments.products.T).all()
        and (squares >= 0).all()
        # The Cauchy-Schwarz inequality, with a tolerance for rounding.
        and (moments.products**2 <= np.outer(squares + 1e-6, squares + 1e-6) * 1.001).all()
        and np.isfinite(moments.higher_power_sums).all()
        and 0 <= moments.noise < MAX_MAGNITUDE
    ):
        raise build_malformed_error(_IMPOSSIBLE_SUMS)
    return moments


def validate_counts(counts: Ints, row_count: int) -> Ints:
    """Return (M, M) overlap `counts`, or raise PeerError if no `row_count` rows could give them."""
    present_counts = np.diag(counts)
    is_in_range = (counts >= 0) & (counts <= present_counts) & (present_counts <= row_count)
    if row_count > MAX_ROWS or not (is_in_range & (counts == counts.T)).all():
        raise build_malformed_error(_IMPOSSIBLE_SUMS)
    return counts


def validate_predictor_names(names: list[str]) -> tuple[str, ...]:
    """Return a study's predictor `names` as a tuple.

    Raises:
        RefusedError: If there are more than MAX_STUDY_PREDICTORS.
        PeerError: If a name is repeated.
    """
    if len(names) > MAX_STUDY_PREDICTORS:
        raise RefusedError(
            f"A study takes at most {MAX_STUDY_PREDICTORS:,} predictors, and this one has "
            f"{len(names):,}. Choose fewer with --columns or --exclude."
        )
    if len(set(names)) != len(names):
        raise build_malformed_error("the same predictor twice")
    return tuple(names)
