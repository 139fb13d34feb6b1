"""The registry of studies, which authorizes sites to open, join, inspect and cancel them."""

import time
from collections import Counter, deque
from dataclasses import replace
from datetime import UTC, datetime

from suel.errors import InputError, RefusedError, SuelError
from suel_proto.config.study_config import NEW_ROWS_SUFFIX, StudyConfig, build_study_key
from suel_proto.crypto.identity import PartyCertificate, check_name
from suel_proto.crypto.trust_store import TrustStore
from suel_proto.transport.messages import PROTOCOL_VERSION, decode_failure
from suel_proto.v1 import coordinator_pb2 as wire
from suel_server.fitting import FitExecutor
from suel_server.site_connection import SiteConnection
from suel_server.store import CoordinatorStore, PersistedStudy
from suel_server.study import ActiveStudy, build_study_status

# The most open studies that one site may have opened.
MAX_OPEN_STUDIES = 64
MAX_LISTED_STUDIES = 200
MAX_REJECTED_CLIENTS = 5
# After a restart, no study reaches its deadline for this long, so that sites can reconnect.
RESTART_GRACE_SECONDS = 300
# Sites that were waiting before a restart reconnect within this time. Until it has passed, nobody
# may replace their study's terms.
RECONNECT_SECONDS = 15


class Coordinator:
    """Manages all open studies and decides who may access them.

    Attributes:
        store: The database.
        roster: The parties that may connect.
        studies: The open studies by key, which is the name with a suffix for a batch of new rows.
        rejected_clients: (time, "", peer address, reason) of the last callers that were refused
            before naming a study. They are kept in memory so that they cause no disk write.
        ended_counts: By final state, the number of studies that have ended since the start.
        relayed_bytes: The frame data received since the start.
    """

    def __init__(self, roster: TrustStore, store: CoordinatorStore) -> None:
        """Resume the open studies in `store`, extending their deadlines so sites can reconnect."""
        self.store = store
        self._fit_executor = FitExecutor()
        self.studies: dict[str, ActiveStudy] = {}
        self.rejected_clients = deque[tuple[float, str, str, str]](maxlen=MAX_REJECTED_CLIENTS)
        self.ended_counts = Counter[str]()
        self.relayed_bytes = 0
        self.set_roster(roster)
        for record in store.list_open_studies():
            grace_seconds = min(
                StudyConfig.from_stored(record.terms).timeout, RESTART_GRACE_SECONDS
            )
            record = replace(record, deadline=max(record.deadline, time.time() + grace_seconds))
            self._activate_study(record).reconnect_deadline = time.time() + RECONNECT_SECONDS

    @property
    def site_connections(self) -> list[SiteConnection]:
        """Return the connections of all sites in all open studies."""
        return [
            connection
            for study in self.studies.values()
            for connection in study.connections.values()
        ]

    @property
    def queued_bytes(self) -> int:
        """Return the total size of the frames that are queued for all sites."""
        return sum(connection.outbox.data_bytes for connection in self.site_connections)

    def set_roster(self, roster: TrustStore) -> None:
        """Replace the roster, and disconnect the sites that `roster` no longer authorizes."""
        self.roster = roster
        self._certificates_by_digest = {card.digest: card for card in roster.cards}
        self.disconnect_unauthorized_sites()

    def disconnect_unauthorized_sites(self) -> None:
        """Close each connection whose certificate has expired or is no longer on the roster.

        TLS checks a certificate only once, when the connection is made.
        """
        for study in list(self.studies.values()):
            for connection in list(study.connections.values()):
                try:
                    self.authenticate_certificate(connection.certificate)
                except RefusedError as error:
                    connection.close_with(error)
                    study.remove_connection(connection)

    def authenticate_certificate(self, presented: PartyCertificate) -> PartyCertificate:
        """Return the roster's entry for `presented`. Raise RefusedError if absent or expired.

        The entire certificate must match, because the name in it proves nothing.
        """
        card = self._certificates_by_digest.get(presented.digest)
        if not card:
            raise RefusedError(
                "Your certificate is not on the coordinator's roster. Send its operator your "
                "card, and use the roster that you get back."
            )
        card.check_validity_period(datetime.now(UTC))
        return card

    def join_study(self, connection: SiteConnection, hello: wire.Hello) -> ActiveStudy | None:
        """Add `connection` to the study that `hello` names, opening it if needed, and return it.

        If the study has ended, this closes `connection` with its final response and returns None.

        Raises:
            RefusedError: If the site's protocol version, roster or terms differ from the study's.
        """
        terms = self._validate_hello(connection, hello)
        name = build_study_key(check_name(hello.study, "study"), terms)
        study = self.studies.get(name)
        if study and terms != study.terms and self._can_replace_terms(connection, hello, study):
            self._check_roster(terms, hello)
            error = RefusedError(
                f"{connection.name} opened the study {name} again, on other terms."
            )
            study.end_with_error(error, connection.name, "cancelled")
            study = self.studies.get(name)
        if not study:
            record = self.store.find_study(name)
            if record and (
                final_response := self._get_final_response(connection, hello, terms, record)
            ):
                connection.close_with(final_response)
                return None
            self._check_roster(terms, hello)
            connection.other_waiting_studies = self._list_studies_awaiting(connection.name)[:3]
            generation = record.generation + 1 if record else 1
            study = self._open_study(name, connection, terms, generation)
        else:
            check_same_terms(connection, terms, study.record)
            self._check_roster(terms, hello)
        study.add_connection(connection)
        return study

    def list_statuses(self, caller: PartyCertificate, name: str = "") -> list[wire.StudyStatus]:
        """Return the status of the study `name`, or without one of `caller`'s recent studies.

        The coordinator's own certificate may see every study.
        """
        if name:
            records = self._find_visible_studies(caller, name)
        else:
            party = None if _is_coordinator(caller) else caller.name
            records = self.store.list_recent_studies(MAX_LISTED_STUDIES, party)
        active_studies = self.studies
        return [
            active_studies[record.name].get_status()
            if record.name in active_studies
            else build_study_status(record)
            for record in records
        ]

    def read_model(self, caller: PartyCertificate, name: str) -> bytes:
        """Return the model JSON of the study `name` if `caller` may see it, and audit the read."""
        model_json = self.store.read_model(self._find_visible_studies(caller, name)[0].name)
        if not model_json:
            raise InputError(f"The study {name} has no model. `suel status` shows where it stands.")
        self.store.append_audit_event("result read", name, caller.name)
        return model_json

    def cancel_study(self, caller: PartyCertificate, name: str) -> None:
        """Cancel the open study `name`, and any open batch of new rows for it, as `caller`."""
        open_keys = [
            record.name
            for record in self._find_visible_studies(caller, name)
            if record.name in self.studies
        ]
        if not open_keys:
            raise InputError(f"The study {name} has ended, so there is nothing to cancel.")
        for key in open_keys:
            self.store.append_audit_event("cancel requested", key, caller.name)
            error = RefusedError(f"{caller.name} cancelled the study {name}. Ask them why.")
            self.studies[key].end_with_error(error, caller.name, "cancelled")

    def suspend_studies(self) -> None:
        """Stop the work of all open studies for a shutdown, leaving them open in the database."""
        for study in self.studies.values():
            study.suspend_work()

    def _list_studies_awaiting(self, site_name: str) -> list[str]:
        """Return the keys of the open studies in which `site_name` has yet to connect."""
        return [key for key, study in self.studies.items() if site_name in study.missing_parties]

    def _validate_hello(self, connection: SiteConnection, hello: wire.Hello) -> StudyConfig:
        """Return the terms in `hello`, after checking its protocol and that the site takes part."""
        if hello.protocol != PROTOCOL_VERSION:
            raise RefusedError(
                f"Your suel speaks protocol {hello.protocol} and the coordinator's speaks "
                f"{PROTOCOL_VERSION}. Upgrade whichever is older."
            )
        terms = StudyConfig.parse_fields(hello.terms).resolve_defaults(list(self.roster.sites))
        if connection.name not in terms.participants:
            raise RefusedError(
                f"{connection.name} is not among the participants. Add it to the terms."
            )
        return terms

    def _can_replace_terms(
        self, connection: SiteConnection, hello: wire.Hello, study: ActiveStudy
    ) -> bool:
        """Return whether the site of `connection` may reopen `study` with different terms.

        A participant may if it is not reconnecting and no other party is waiting. That is safe,
        because each site's ledger holds it to the terms under which it has sent shares.
        """
        is_new_connection = connection.name in study.record.parties and not hello.generation
        return is_new_connection and study.has_no_other_party(connection.name)

    def _check_roster(self, terms: StudyConfig, hello: wire.Hello) -> None:
        """Raise RefusedError if `hello` has other certificates for the participants of `terms`."""
        if hello.certificates != self.roster.hash_certificates(terms.participants):
            raise RefusedError(
                "Your roster has other certificates for the participants than the coordinator's, "
                f"whose fingerprint is {self.roster.compute_fingerprint()}. Get the current roster."
            )

    def _get_final_response(
        self,
        connection: SiteConnection,
        hello: wire.Hello,
        terms: StudyConfig,
        record: PersistedStudy,
    ) -> wire.JoinResponse | SuelError | None:
        """Return what to tell a site that joins the ended study `record`, or None to reopen it.

        That is `Finished` if the site has stored the result, a refusal if it has not, or the
        study's error if the site was part of this generation when it failed.
        """
        is_reconnecting = (
            hello.generation == record.generation and connection.name in record.parties
        )
        if record.state == "finished":
            # A site's table may be unchanged in a new batch, so a stored result does not prove
            # that it is asking about the finished one.
            if terms.scores_new_rows and not (hello.has_stored_result and is_reconnecting):
                return None
            check_same_terms(connection, terms, record)
            if not hello.has_stored_result:
                return RefusedError(
                    f"The study {record.name} has finished, and your home has no record of it "
                    f"with these data. Choose a new name, or fetch its model with `suel status "
                    f"{record.name} -o DIR`."
                )
            return wire.JoinResponse(finished=wire.Finished())
        if not is_reconnecting:
            return None
        failure_kind = wire.FailureKind.ValueType(record.exit_code)
        return decode_failure(wire.Failure(kind=failure_kind, reason=record.reason))

    def _open_study(
        self, name: str, connection: SiteConnection, terms: StudyConfig, generation: int
    ) -> ActiveStudy:
        """Store and return a new study with the key `name`, opened by the site of `connection`.

        Raises RefusedError if that site already has `MAX_OPEN_STUDIES` open.
        """
        openers = [study.record.opened_by for study in self.studies.values()]
        if openers.count(connection.name) >= MAX_OPEN_STUDIES:
            raise RefusedError(
                f"{connection.name} has opened {MAX_OPEN_STUDIES} studies that have not ended, "
                "which is the limit. End some with `suel cancel`."
            )
        record = PersistedStudy(
            name=name,
            generation=generation,
            opened_by=connection.name,
            terms=terms.to_json(),
            state="open",
            deadline=time.time() + terms.timeout,
            parties=terms.participants,
        )
        self.store.save_study(record, "opened", connection.name)
        if waivers := terms.list_privacy_waivers():
            self.store.append_audit_event("waivers", name, connection.name, ", ".join(waivers))
        return self._activate_study(record)

    def _activate_study(self, record: PersistedStudy) -> ActiveStudy:
        """Create the in-memory study for `record`, add it to `studies`, and return it."""
        study = self.studies[record.name] = ActiveStudy(
            record, self.store, self._fit_executor, self._remove_ended_study
        )
        return study

    def _remove_ended_study(self, record: PersistedStudy) -> None:
        """Remove the ended study `record` from `studies`, and count its final state."""
        del self.studies[record.name]
        self.ended_counts[record.state] += 1

    def _find_visible_studies(self, caller: PartyCertificate, name: str) -> list[PersistedStudy]:
        """Return the stored study `name` and its batch of new rows, where `caller` may see them.

        Raises InputError if there is neither, so an outsider cannot tell that a study exists.
        """
        stored = filter(None, map(self.store.find_study, [name, name + NEW_ROWS_SUFFIX]))
        visible = [
            record for record in stored if _is_coordinator(caller) or caller.name in record.parties
        ]
        if visible:
            return visible
        raise InputError(f"You have no study named {name[:80]}. `suel status` lists yours.")


def _is_coordinator(caller: PartyCertificate) -> bool:
    """Return whether `caller` is the coordinator, the only party with an address on the roster."""
    return bool(caller.address)


def check_same_terms(
    connection: SiteConnection, terms: StudyConfig, record: PersistedStudy
) -> None:
    """Raise RefusedError unless the site is a party to the study `record` and has its `terms`."""
    agreed_terms = StudyConfig.from_stored(record.terms)
    if connection.name not in record.parties:
        raise RefusedError(
            f"The study {record.name} began without {connection.name}. Choose another study name."
        )
    if differences := terms.list_differences(agreed_terms):
        description = "; ".join(
            f"`{field}` is {site_value[:200]} for you and {study_value[:200]} in the study"
            for field, site_value, study_value in differences[:3]
        )
        remedy = "Use the same terms as the others, or another study name."
        if record.state == "open":
            remedy += f" If theirs are the mistake, `suel cancel {record.name}` frees the name."
        if terms.participants != agreed_terms.participants:
            remedy = (
                "One of you may have an old roster: compare fingerprints, or use --participants."
            )
        raise RefusedError(
            f"Your terms differ from those of the study {record.name}: {description}. {remedy}"
        )
