"""A temporary consortium: new keys, a home for each site, and a coordinator on loopback."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from suel.files import write_text
from suel_client.context import StudyContext
from suel_client.storage.ledger import Ledger
from suel_client.storage.randomness import SecretGenerator
from suel_client.storage.state_directory import StateDirectory
from suel_proto.crypto.identity import Identity, PartyCertificate
from suel_proto.crypto.trust_store import TrustStore
from suel_server.daemon import Daemon, serve_coordinator
from suel_tools.local.seeding import SeededGenerator


@dataclass(frozen=True)
class LocalCluster:
    """A running coordinator, its `roster` file, and each site's home and seeded generator."""

    daemon: Daemon
    roster: Path
    homes: Mapping[str, Path]
    generators: Mapping[str, SecretGenerator]

    def get_join_options(self, site: str) -> dict[str, Any]:
        """Return the keywords of `suel_client.join` that make a caller the site named `site`."""
        return {"roster": self.roster, "home": self.homes[site]}

    def seed_site(self, context: StudyContext) -> StudyContext:
        """Return `context` with its site's seeded generator, or unchanged if there is no seed."""
        generator = self.generators.get(context.member.name, context.generate_secret)
        return replace(context, site=replace(context.site, generate_secret=generator))


@asynccontextmanager
async def start_local_cluster(
    sites: Iterable[str], seed: int | None = None
) -> AsyncIterator[LocalCluster]:
    """Yield a running coordinator and a new home for each name in `sites`, for one block.

    With a `seed`, the sites' noise is reproducible. Their privacy budgets are unlimited.
    """
    identities = [Identity.generate_self_signed(site) for site in sites]
    names = [identity.name for identity in identities]
    coordinator_names = {f"coordinator{suffix}" for suffix in ["", *range(len(names))]}
    coordinator = Identity.generate_self_signed(min(coordinator_names - {*names}))
    generators = {} if seed is None else {name: SeededGenerator(seed, name) for name in names}

    def build_roster(port: int) -> TrustStore:
        """Return the roster of all parties, with the coordinator at `port` on loopback."""
        coordinator_card = PartyCertificate(coordinator.certificate, f"127.0.0.1:{port}")
        return TrustStore.from_cards([coordinator_card, *(site.card for site in identities)])

    with TemporaryDirectory(prefix="suel-") as directory:
        homes = {name: Path(directory, f"site{index}") for index, name in enumerate(names)}
        for identity in identities:
            StateDirectory(homes[identity.name]).save_identity(identity)
            Ledger(homes[identity.name]).set_budget(inf)
        roster = build_roster(0)
        async with serve_coordinator(
            lambda: (roster, coordinator), Path(directory, "hub"), roster.coordinator_address
        ) as daemon:
            roster = build_roster(daemon.port)
            roster_file = Path(directory, "consortium.toml")
            write_text(roster_file, roster.to_toml())
            yield LocalCluster(daemon, roster_file, homes, generators)
