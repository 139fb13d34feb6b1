"""The consortium's certificates, which are the root of trust for TLS and for signatures.

The user docs call the trust store the roster, and each party's certificate its card.
"""

import json
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from typing import Any

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from suel.errors import InputError, RefusedError
from suel_proto.address import split_address
from suel_proto.crypto.identity import PartyCertificate, check_name

FORMAT_VERSION = 1
MAX_SITES = 1_000
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class TrustStore:
    """A consortium's roster.

    Attributes:
        coordinator: The coordinator's card, which has its address.
        sites: Each site's card, keyed and sorted by name.
    """

    coordinator: PartyCertificate
    sites: Mapping[str, PartyCertificate]

    @classmethod
    def from_cards(cls, cards: Sequence[PartyCertificate]) -> TrustStore:
        """Build a trust store from all parties' `cards`.

        Raises InputError unless exactly one card has an address, all names are distinct, and there
        are at most MAX_SITES sites.
        """
        coordinators = [card for card in cards if card.address]
        if len(coordinators) != 1:
            raise InputError(
                f"A roster needs one coordinator, and these cards have {len(coordinators)}. "
                "The coordinator's card is the one made with `suel init NAME --address HOST:PORT`."
            )
        for name, count in Counter(card.name for card in cards).items():
            if count > 1:
                raise InputError(f"Two cards have the name {name}. Give each party its own name.")
        if len(cards) > MAX_SITES + 1:
            raise InputError(f"A roster holds at most {MAX_SITES} sites. Split the consortium.")
        sites = sorted((card for card in cards if not card.address), key=lambda card: card.name)
        return cls(coordinators[0], {card.name: card for card in sites})

    @property
    def cards(self) -> list[PartyCertificate]:
        """Return all cards: the coordinator's, then the sites' in order of name."""
        return [self.coordinator, *self.sites.values()]

    @property
    def coordinator_address(self) -> str:
        """Return the coordinator's HOST:PORT."""
        assert self.coordinator.address
        return self.coordinator.address

    def to_toml(self) -> str:
        """Return the text of the roster file: a comment with the fingerprint, then all cards."""
        header = f"# A suel roster. Fingerprint: {self.compute_fingerprint()}\n"
        return header + cards_to_toml(self.cards)

    def compute_fingerprint(self) -> str:
        """Return a short hexadecimal hash of all certificates, for members to compare out of band.

        It excludes the coordinator's address, which members may change.
        """
        digest = sha256(b"".join(card.digest for card in self.cards)).digest()
        return digest[:20].hex("-", 2)

    def hash_certificates(self, names: Iterable[str]) -> bytes:
        """Return the SHA-256 over the certificates of the sites `names`, in that order."""
        return sha256(b"".join(self.get_site_card(name).digest for name in names)).digest()

    def get_site_card(self, name: str) -> PartyCertificate:
        """Return the card of the site `name`, or raise RefusedError if it is not on the roster."""
        if name not in self.sites:
            raise RefusedError(
                f"{name} is not a site on the roster. Correct the name, or add its card."
            )
        return self.sites[name]


def cards_to_toml(cards: Sequence[PartyCertificate]) -> str:
    """Serialize `cards` as TOML. A card file and a roster file both have this format."""
    text = f"format = {FORMAT_VERSION}\n"
    for card in cards:
        text += f"\n[[party]]\nname = {json.dumps(card.name, ensure_ascii=False)}\n"
        if card.address:
            text += f"address = {json.dumps(card.address, ensure_ascii=False)}\n"
        text += f'certificate = """\n{card.pem.decode()}"""\n'
    return text


@lru_cache(maxsize=1)
def cards_from_toml(text: str) -> tuple[PartyCertificate, ...]:
    """Parse the `text` of a card file or a roster file, or raise InputError if it is invalid.

    The last result is cached, because all sites of an in-process federation read the same roster.
    """
    try:
        content = tomllib.loads(text)
        if content["format"] != FORMAT_VERSION:
            raise InputError("It was written by a newer suel. Upgrade suel.")
        return tuple(map(_parse_card, content["party"]))
    except InputError:
        raise
    except (*_PARSE_ERRORS, UnsupportedAlgorithm, x509.InvalidVersion):
        raise InputError(
            "It is not a card or a roster, or it is damaged. Ask for a fresh copy."
        ) from None


def _parse_card(entry: dict[str, Any]) -> PartyCertificate:
    """Return the card in one [[party]] `entry`, after validating its key type, name and address."""
    certificate = x509.load_pem_x509_certificate(entry["certificate"].encode())
    card = PartyCertificate(certificate, entry.get("address"))
    key = card.certificate.public_key()
    if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp256r1":
        raise ValueError(f"The certificate's key, of type {type(key).__name__}, is not P-256.")
    if check_name(card.name, "party") != entry["name"]:
        raise InputError(
            f"The entry {entry['name']!r} holds the certificate of {card.name}. "
            "Ask for a fresh copy."
        )
    if card.address is not None:
        split_address(card.address)
    return card
