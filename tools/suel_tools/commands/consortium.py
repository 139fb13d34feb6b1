"""The commands that set up a consortium and manage its studies."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any
lazy import asyncio

from typer import Argument, Context, Option

from suel.errors import InputError
from suel_tools.commands import options as opt
from suel_tools.commands.option_groups import expand_option_groups
from suel_tools.commands.study_options import DEFAULT_ROSTER, RosterFile, collect_term_options
from suel_tools.terminal import console, study_display
lazy from suel.files import write_text
lazy from suel.loading import parse_model
lazy from suel_client import api
lazy from suel_client.connection import rpc
lazy from suel_client.data import terms_file
lazy from suel_client.privacy.disclosure_report import attach_disclosures
lazy from suel_client.storage.state_directory import (
    ConsortiumMember,
    StateDirectory,
    read_cards,
    read_roster,
)
lazy from suel_proto.address import check_connect_address
lazy from suel_proto.config.study_config import StudyConfig
lazy from suel_proto.crypto.identity import Identity, PartyCertificate, check_name
lazy from suel_proto.crypto.trust_store import TrustStore, cards_to_toml
lazy from suel_tools.output import results
lazy from suel_tools.output.destinations import check_editable_file

DEFAULT_TERMS = Path("terms.toml")
# The first bytes of each kind of file.
CARD_HEADER, ROSTER_HEADER, TERMS_HEADER = (
    b"format = ",
    b"# A suel roster.",
    b"# The terms of a suel study.",
)


def init(
    name: Annotated[str, Argument(help="How the others will know this party.")],
    address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Where sites reach it. This makes it the coordinator."),
    ] = None,
    rotate: Annotated[
        bool, Option("--rotate", help="Make a new key, though this name has one.")
    ] = False,
) -> None:
    """Make this party's key in its home, and write NAME.card for the roster."""

    home, card = StateDirectory.from_path(), Path(f"{check_name(name, 'party')}.card")
    check_editable_file(card, CARD_HEADER)
    if address is not None:
        check_connect_address(address)
    elif card.is_file() and card.stat().st_size:
        address = read_cards(card)[0].address  # The coordinator stays the coordinator.
    existing = [identity for identity in home.load_identities() if identity.name == name]
    identity = Identity.generate_self_signed(name) if rotate or not existing else existing[-1]
    home.save_identity(identity)
    write_text(card, cards_to_toml([PartyCertificate(identity.certificate, address)]))
    action = "Kept" if identity in existing else "Made"
    console.out.print(f"{action} the key of {name} in {home.path}.")
    console.out.print(f"Wrote {name}.card, which holds no secret. Send it to the roster's keeper.")


def roster(
    cards: Annotated[
        list[Path],
        Argument(help="Cards, or a roster and then cards that add to it or replace its own."),
    ],
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="The default is consortium.toml.")
    ] = None,
    remove: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave this party out.")
    ] = None,
    as_json: opt.Json = False,
) -> None:
    """Put cards together into the roster, and print the fingerprint that members compare.

    Given one roster and nothing to change, it only prints.
    """

    card_lists = [read_cards(path) for path in cards]
    single_cards = [cards[0] for cards in card_lists if len(cards) == 1]
    renewed_names = {card.name for card in single_cards}
    roster_cards = [
        card
        for cards in card_lists
        if len(cards) > 1
        for card in cards
        if card.name not in renewed_names
    ]
    if unknown := {*(remove or ())} - {card.name for card in roster_cards + single_cards}:
        raise InputError(f"No card has the name {min(unknown)}. Check --remove.")
    trust_store = TrustStore.from_cards(
        [card for card in roster_cards + single_cards if card.name not in (remove or ())]
    )
    has_changes = bool(out or remove or len(card_lists) > 1)
    if has_changes:
        check_connect_address(trust_store.coordinator_address)
        rosters = [
            path for path, file_cards in zip(cards, card_lists, strict=True) if len(file_cards) > 1
        ]
        _check_roster_target(out, rosters, [path for path in cards if path not in rosters])
        write_text(out or DEFAULT_ROSTER, trust_store.to_toml())
    warn_of_expiry(trust_store)
    if as_json:
        console.show_json(
            {"fingerprint": trust_store.compute_fingerprint(), "sites": list(trust_store.sites)}
        )
        return
    console.out.print(
        f"Coordinator: {trust_store.coordinator.name} at {trust_store.coordinator_address}"
    )
    console.out.print(f"Sites: {', '.join(trust_store.sites)}")
    console.out.print(f"Fingerprint: {trust_store.compute_fingerprint()}")
    if has_changes:
        console.show_written([out or DEFAULT_ROSTER])


def _check_roster_target(out: Path | None, rosters: list[Path], cards: list[Path]) -> None:
    """Raise InputError unless the new roster may be written to `out`, or to the default path.

    One of the input `rosters` may be updated in place, but a roster from elsewhere never replaces
    the trusted one by default. The input `cards` are never replaced.
    """

    target = out or DEFAULT_ROSTER
    if target.exists() and any(map(target.samefile, rosters)):
        return
    if target.exists() and rosters and not out:
        raise InputError(
            f"{target} is another roster than {rosters[0]}, and was left as it is. Say where the "
            "new one goes with -o."
        )
    check_editable_file(target, ROSTER_HEADER, cards)


@expand_option_groups(terms=collect_term_options)
def terms(
    context: Context,
    terms: dict[str, Any],
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="FILE", help="The default is terms.toml.")
    ] = None,
) -> None:
    """Write a terms file that explains each term, and print it."""

    target, source = out or DEFAULT_TERMS, terms.pop("terms")
    fields = terms_file.merge_term_fields(source, terms)
    if fields.get("cohort"):
        fields["cohort"] = terms_file.get_relative_cohort_path(fields["cohort"], terms_path=target)
    text = terms_file.to_toml(StudyConfig.parse_fields(fields))
    keeps_existing = not out and target.is_file() and target.stat().st_size > 0
    if not keeps_existing:
        check_editable_file(target, TERMS_HEADER, opt.list_input_files(context))
    print(text, end="", flush=True)
    if keeps_existing:
        if target.read_bytes() != text.encode():
            console.show_warning(
                f"{target} exists and was left as it is. Name a file to write with -o."
            )
        return
    write_text(target, text)
    console.show_written([target])


def status(
    context: Context,
    study: Annotated[str, Argument(help="One study. The default is all of yours.")] = "",
    roster: RosterFile = DEFAULT_ROSTER,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="DIR", help="Fetch the finished study's shared model."),
    ] = None,
    as_json: opt.Json = False,
) -> None:
    """Show where studies stand, and who is missing."""

    if out and not study:
        raise InputError("-o fetches one study's model. Name the study.")
    member = _load_member(roster)
    study_display.show_status(asyncio.run(rpc.fetch_status(member, study)), as_json)
    if out:
        directory = opt.lock_output_for_command(
            context, out, file_set := results.make_result_file_set(report=True)
        )
        model = parse_model(asyncio.run(rpc.fetch_result(member, study)))
        console.show_written(
            directory.publish_files(
                file_set, results.make_result_writers(attach_disclosures(model))
            )
        )


def budget(
    total: Annotated[
        float | None, Option("--set", metavar="EPSILON", help="Change the total. This is logged.")
    ] = None,
    as_json: opt.Json = False,
) -> None:
    """Show what this site's studies have spent of its privacy budget, and what is left."""

    study_display.show_budget(api.budget(set=total), as_json)


def cancel(
    study: Annotated[str, Argument(help="The study's name.")], roster: RosterFile = DEFAULT_ROSTER
) -> None:
    """End an unfinished study for everyone. Any participant or the operator may."""

    asyncio.run(rpc.cancel_study(_load_member(roster), study))
    console.out.print(f"Cancelled {study}.")


def warn_of_expiry(roster: TrustStore) -> None:
    """Print a warning for each certificate in `roster` that has expired or soon will."""
    for notice in filter(
        None, (card.get_expiry_warning(datetime.now(UTC)) for card in roster.cards)
    ):
        console.show_warning(notice)


def _load_member(roster: Path) -> ConsortiumMember:
    """Return this home's identity as any party, site or coordinator, in the file `roster`."""

    return StateDirectory.from_path().load_any_member(read_roster(roster))
