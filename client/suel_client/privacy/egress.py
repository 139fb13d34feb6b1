"""The single egress point of a site, which records a study before any of its statistics leave."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from hashlib import sha256
from math import isfinite
from typing import Any

from suel.statistics.queries import Query
from suel_client.context import ProgressCallback, StudyContext
from suel_client.disclosure_specs import CONFIRMATION, SEED_TOKENS, SESSION_CONTROL, DisclosureSpec
from suel_client.mechanisms.base import NoiseSetup
from suel_client.mechanisms.factory import create_mechanism
from suel_client.privacy.channel import Channel, DryRunChannel, NetworkChannel
from suel_client.privacy.disclosure_report import build_disclosure_report
from suel_client.privacy.disclosures import list_party_disclosures
from suel_client.storage.ledger import LedgerEntry, Reservation
from suel_proto.crypto.handshake import Handshake
from suel_proto.crypto.keys import PairwiseKeys
from suel_proto.transport import messages
from suel_proto.transport.link import Link
from suel_proto.transport.messages import COORDINATOR
from suel_proto.v1.payloads_pb2 import Offer

RESERVATION_POLL_SECONDS = 0.2
# The most bytes, for each party, in the coordinator's replies during the key exchange.
MAX_OFFER_BYTES = 300
MAX_CONFIRMATION_TAG_BYTES = 64


class EgressGuard:
    """Open channels for one attempt at a study, and only for its declared disclosures.

    Until `exchange_keys` has run, the guard serves a dry run, and neither sends nor records.

    Attributes:
        site: This site's table, terms and ledger.
        me: This site's name.
        parties: The parties of this attempt, in protocol order.
        progress: Reports the current stage, which the other parties can read.
        mechanism: The study's mechanism, which `commit_study` seeds.
        attempt_id: The hash of the key exchange, which `exchange_keys` sets.
        is_committed: Whether `commit_study` has succeeded.
        has_labels: Whether any site has labels, once the study is committed.
        suppressed_columns: The reason for each of this site's columns that a limit excludes.
        disclosure_record: The audit log's fields that the model and the report repeat.
    """

    attempt_id: bytes
    _keys: PairwiseKeys

    def __init__(
        self, site: StudyContext, parties: tuple[str, ...], progress: ProgressCallback
    ) -> None:
        """Create an unconnected guard for `site` in an attempt with `parties`."""
        self.site = site
        self.terms = site.terms
        self.me = site.member.name
        self.parties = parties
        self.progress = progress
        self.mechanism = create_mechanism(site.terms)
        self.is_committed = False
        self.has_labels = False
        self.suppressed_columns: Mapping[str, str] = {}
        self.disclosure_record: dict[str, Any] = {}
        self._channel_counts = Counter[str]()
        self._link: Link | None = None

    @property
    def is_dry_run(self) -> bool:
        """Return whether the guard has no link, so that its channels only simulate the parties."""
        return self._link is None

    async def exchange_keys(self, link: Link) -> None:
        """Log the attempt, agree on pairwise keys over `link`, and send through it from now on.

        Peers confirm to each other that they saw the same key offers.
        """
        site = self.site
        report = build_disclosure_report(site, {})
        site.ledger.append_audit_event("joining", report.to_audit_fields())
        self.progress("agreeing on keys", None)
        member, parties = site.member, self.parties
        step = f"{SESSION_CONTROL.name} 0"

        async def exchange_via_coordinator(payload: bytes, max_bytes: int) -> dict[str, bytes]:
            """Send `payload`, and return the coordinator's reply of up to `max_bytes` by party."""
            await link.send_message(COORDINATOR, step, payload)
            reply = await link.receive_message(COORDINATOR, step, max_bytes * len(parties))
            return dict(zip(parties, messages.decode_bundle(reply, len(parties)), strict=True))

        handshake = Handshake(
            member.identity, member.roster, site.study_name, self.terms, parties, link.attempt
        )
        local_offer = handshake.create_offer().SerializeToString()
        offers = await exchange_via_coordinator(local_offer, MAX_OFFER_BYTES)
        keys = handshake.accept_offers(
            {party: messages.parse_message(Offer, offers[party]) for party in parties}
        )
        local_tags = (
            keys.derive_confirmation_tag(party) if party in keys.peers else b"" for party in parties
        )
        peer_tags = await exchange_via_coordinator(
            messages.encode_bundle(*local_tags), MAX_CONFIRMATION_TAG_BYTES
        )
        for party, tag in peer_tags.items():
            if party in keys.peers:
                keys.check_confirmation_tag(party, tag)
        link.enable_encryption(keys)
        self._link = link
        self._keys = keys
        self.attempt_id = keys.transcript_hash

    def open_channel(self, disclosure: DisclosureSpec | Query) -> Channel:
        """Return a new channel, with keys of its own, on which to send `disclosure`.

        Raises:
            RuntimeError: The study does not declare `disclosure` for this party, or it is not
                preliminary and the study is not committed yet. Either is a bug in suel.
        """
        name = disclosure.name
        declared = list_party_disclosures(
            self.me, self.terms, has_data=self.site.dataset is not None, labelled=self.has_labels
        )
        spec = next((spec for spec in declared if spec.name == name), None)
        if spec is None:
            raise RuntimeError(f"Disclosure {name!r} is not declared for party {self.me!r}.")
        if not (spec.is_preliminary or self.is_committed):
            raise RuntimeError(
                f"Disclosure {name!r} requires commit_study, but the study is not yet recorded."
            )
        if self._link is None:
            return DryRunChannel(self.me, self.parties)
        self._channel_counts[name] += 1
        step = f"{name} {self._channel_counts[name]}"
        return NetworkChannel(
            self._link, self._keys, self.parties, self.terms.collusion_threshold, step
        )

    async def commit_study(
        self, serialized_schema: bytes = b"", *, has_labels: bool = False
    ) -> None:
        """Charge the budget and log the study, after which sums and shares of scores may leave.

        Each party reserves the cost and runs all its ledger's checks, and charges only once all
        have confirmed. So a study that any ledger refuses charges no site. A dry run only checks
        that the ledger would accept a retry.

        Args:
            serialized_schema: Identifies which cell of a sum belongs to which predictor.
            has_labels: Whether any site has labels.
        """
        site = self.site
        if has_labels and not self.terms.accepts_labels:
            raise messages.build_malformed_error("labels that the terms do not allow")
        self.has_labels = has_labels
        rho = site.compute_rho(labelled=has_labels)
        entry = LedgerEntry(site.ledger_key, self.terms, self.parties, site.input_digest)
        if self.is_dry_run:
            site.ledger.check_retry(entry)
        else:
            await self._charge_budget(entry, rho, serialized_schema)
            self._log_sharing(rho)
        self.is_committed = True

    def pin_digest(self, step: str, value: bytes) -> None:
        """Store the hash of `value` for `step`, or raise if an earlier attempt stored another."""
        self.site.ledger.store_pin(self.site.ledger_key, step, sha256(value).digest())

    def suppress_columns(self, reasons: Mapping[str, str]) -> None:
        """Record the columns that a disclosure limit excludes, given `reasons` by column name.

        A row split finds them only after the commit, so they get an audit event of their own.
        """
        self.suppressed_columns = {**self.suppressed_columns, **reasons}
        if reasons and self.is_committed and not self.is_dry_run:
            self.site.ledger.append_audit_event(
                "held back", {"study": self.site.study_name, "held_back": reasons}
            )

    async def _charge_budget(
        self, entry: LedgerEntry, rho: float, serialized_schema: bytes
    ) -> None:
        """Reserve `rho` for `entry`, seed the mechanism, and charge once all parties confirm."""
        site = self.site
        async with self._reserve_budget(entry, rho) as reservation:
            setup = NoiseSetup(
                reservation.seed,
                serialized_schema,
                self.parties,
                self.has_labels,
                self._exchange_seed_tokens,
            )
            pins = await self.mechanism.seed_noise(setup)
            site.ledger.check_pins(site.ledger_key, pins)
            await self.open_channel(CONFIRMATION).all_gather(b"")
            site.ledger.charge_reservation(reservation, pins)

    @asynccontextmanager
    async def _reserve_budget(self, entry: LedgerEntry, rho: float) -> AsyncIterator[Reservation]:
        """Hold a reservation of `rho` for `entry`, polling while other studies' block it."""
        while True:
            with self.site.ledger.reserve_budget(entry, rho) as reservation:
                if reservation:
                    yield reservation
                    return
            # Not `self.progress`, whose stage the other parties can read.
            self.site.progress("waiting for another study's budget reservation", None)
            await asyncio.sleep(RESERVATION_POLL_SECONDS)

    async def _exchange_seed_tokens(self, token: bytes) -> list[bytes]:
        """Send this party's seed `token` to all, and return every party's token in party order."""
        tokens = await self.open_channel(SEED_TOKENS).all_gather(token)
        return list(tokens.values())

    def _log_sharing(self, charged_rho: float) -> None:
        """Append the "sharing" audit event for a charge of `charged_rho`, and keep its fields."""
        site = self.site
        budget = site.ledger.read_budget()
        epsilon = self.terms.compute_total_epsilon(labelled=self.has_labels) if charged_rho else 0.0
        budget_status = {"charged": epsilon, "spent": budget.spent, "total": budget.total}
        report = build_disclosure_report(site, self.suppressed_columns, labelled=self.has_labels)
        site.ledger.append_audit_event(
            "sharing", {**report.to_audit_fields(), "budget": budget_status}
        )
        self.disclosure_record = {"disclosed": report.disclosed, "leaves": report.leaves}
        if site.dataset and isfinite(budget.total):
            studies_left = budget.count_affordable_studies()
            self.disclosure_record["budget"] = budget_status | {"studies_left": studies_left}
