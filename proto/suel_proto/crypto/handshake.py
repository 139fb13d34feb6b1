"""Authenticated key agreement between the parties of one attempt."""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from suel.errors import RefusedError
from suel_proto.config.study_config import StudyConfig
from suel_proto.crypto.identity import Identity
from suel_proto.crypto.keys import PairwiseKeys
from suel_proto.crypto.trust_store import TrustStore
from suel_proto.v1.payloads_pb2 import Offer

# In a row split, this many parties share keys with all the others, or t + 1 if that is more.
MIN_CORE_PARTIES = 10


def select_key_peers(local_party: str, parties: Sequence[str], config: StudyConfig) -> list[str]:
    """Return the other `parties` with which `local_party` shares keys.

    In a column split, that is all of them. In a row split, only the first few parties, the core,
    share keys with everyone, so the work is linear in the number of sites. At least one core party
    is honest: its masks hide each site's contribution, and it has verified every offer.
    """
    core = parties
    if config.split == "rows":
        core = parties[: max(MIN_CORE_PARTIES, config.collusion_threshold + 1)]
    candidates = parties if local_party in core else core
    return [party for party in candidates if party != local_party]


class Handshake:
    """One party's side of a signed X25519 key exchange, bound to its view of the attempt."""

    def __init__(
        self,
        identity: Identity,
        trust_store: TrustStore,
        study_name: str,
        config: StudyConfig,
        parties: Sequence[str],
        attempt: int,
    ) -> None:
        """Generate an ephemeral key for `identity`, for this `attempt` of the study.

        Every signature covers `study_name`, `attempt`, `config`, and the certificates of `parties`
        in `trust_store`, so parties that disagree on any of those cannot agree on keys.
        """
        self._identity = identity
        self._trust_store = trust_store
        self._ephemeral_key = X25519PrivateKey.generate()
        self._peers = set(select_key_peers(identity.name, parties, config))
        self._context = [
            "suel key offer 1",
            study_name,
            attempt,
            config.compute_digest(),
            trust_store.hash_certificates(parties).hex(),
        ]

    def create_offer(self) -> Offer:
        """Return this party's ephemeral public key, signed with its identity key."""
        public_key = self._ephemeral_key.public_key().public_bytes_raw()
        body = self._build_signed_body(self._identity.name, public_key)
        return Offer(key=public_key, signature=self._identity.sign_message(body))

    def accept_offers(self, offers: Mapping[str, Offer]) -> PairwiseKeys:
        """Verify the peers' `offers`, and return the pairwise keys, which are not yet confirmed.

        `offers` has every party's offer, including this party's, in the same order everywhere.
        Raises RefusedError if this party's key was replaced, or a signature or key is invalid.
        """
        local_party = self._identity.name
        if offers[local_party].key != self._ephemeral_key.public_key().public_bytes_raw():
            raise RefusedError(
                f"The key of {local_party} was swapped. Have the coordinator checked."
            )
        transcript = sha256()
        shared_secrets = {}
        for party, offer in offers.items():
            body = self._build_signed_body(party, offer.key)
            # Signatures are malleable, so the transcript covers only what was signed.
            transcript.update(body)
            if party in self._peers:
                self._trust_store.get_site_card(party).verify_signature(offer.signature, body)
                shared_secrets[party] = self._compute_shared_secret(party, offer.key)
        return PairwiseKeys(local_party, shared_secrets, transcript.digest())

    def _build_signed_body(self, party: str, public_key: bytes) -> bytes:
        """Return the bytes that `party` signs to offer `public_key` in this attempt."""
        return json.dumps([*self._context, party, public_key.hex()]).encode()

    def _compute_shared_secret(self, peer: str, public_key: bytes) -> bytes:
        """Return the X25519 secret shared with `peer`, or raise RefusedError for an invalid key."""
        try:
            return self._ephemeral_key.exchange(X25519PublicKey.from_public_bytes(public_key))
        except ValueError:
            raise RefusedError(f"{peer} offered an unusable key. Have its suel checked.") from None
