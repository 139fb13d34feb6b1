"""Reproducible secrets for a local federation. Noise derived from them protects nothing."""

import hmac
import json
from collections import Counter
from numbers import Integral

from suel.errors import InputError


def validate_seed(seed: object) -> int | None:
    """Return `seed` as an int or None. Raise InputError unless it is a non-negative integer."""
    if seed is None:
        return None
    if isinstance(seed, bool) or not isinstance(seed, Integral) or int(seed) < 0:
        raise InputError(
            f"`seed` must be a non-negative integer, or None for fresh noise, but is {seed!r}."
        )
    return int(seed)


class SeededGenerator:
    """One site's `SecretGenerator`.

    Calls are counted for each purpose, so a study that fails does not shift a later one's secrets.
    """

    def __init__(self, seed: int, site_name: str) -> None:
        """Create the generator of the site `site_name` in the federation with this `seed`."""
        self._key, self._site_name = f"{seed:x}".encode(), site_name
        self._call_counts = Counter[str]()

    def __call__(self, purpose: str) -> bytes:
        """Return the next 32-byte secret for `purpose`."""
        self._call_counts[purpose] += 1
        label = json.dumps([self._site_name, purpose, self._call_counts[purpose]])
        return hmac.digest(self._key, label.encode(), "sha256")
