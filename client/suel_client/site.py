"""A site's long-lived state, which all of its studies share."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from suel_client.storage.ledger import Ledger
from suel_client.storage.randomness import SecretGenerator, generate_os_secret
from suel_client.storage.state_directory import ConsortiumMember, StateDirectory, read_roster
from suel_proto.crypto.trust_store import TrustStore


@dataclass(frozen=True)
class Site:
    """Holds what outlives a request. Each request has a `StudyContext` that refers to it.

    Attributes:
        member: The site's identity, the roster that lists it, and its state directory.
        generate_secret: The source of all randomness that affects a result. Only a seeded
            `LocalFederation` replaces it.
    """

    member: ConsortiumMember
    generate_secret: SecretGenerator = field(default=generate_os_secret, repr=False)

    @classmethod
    def from_home(cls, home: str | Path | None, roster: str | Path | TrustStore) -> Self:
        """Load the site whose key is in the directory `home` and on `roster`.

        `home=None` selects the default state directory. `roster` may be the path of a roster file.
        """
        trust_store = roster if isinstance(roster, TrustStore) else read_roster(roster)
        return cls(StateDirectory.from_path(home).load_site_member(trust_store))

    @property
    def ledger(self) -> Ledger:
        """Return a handle on the site's ledger. It keeps no connection open."""
        return Ledger(self.member.home.path, self.generate_secret)

    def build_ledger_key(self, study_key: str) -> str:
        """Return `study_key` with the coordinator's name, since a ledger may serve several."""
        return f"{study_key} at {self.member.roster.coordinator.name}"
