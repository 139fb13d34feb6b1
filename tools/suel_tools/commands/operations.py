"""The operator's commands."""

from pathlib import Path
from typing import Annotated
lazy import asyncio
lazy import json

from typer import Argument, Option

from suel_tools.commands.study_options import DEFAULT_ROSTER, RosterFile
lazy from suel_client.storage.ledger import AUDIT_LOG
lazy from suel_client.storage.state_directory import StateDirectory
lazy from suel_server.backup import back_up_database, restore_database
lazy from suel_server.database import DATABASE_FILENAME
lazy from suel_server.store import iter_audit_entries
lazy from suel_tools.serving import serve_until_stopped


def serve(
    roster: RosterFile = DEFAULT_ROSTER,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="The default is the roster's port.")
    ] = None,
    admin: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Health and metrics. The default: loopback, next port."),
    ] = None,
) -> None:
    """Run the coordinator until it is stopped. It takes up a changed roster by itself."""

    asyncio.run(serve_until_stopped(StateDirectory.from_path(), roster, listen, admin))


def backup(file: Annotated[Path, Argument(help="Where to write the copy.")]) -> None:
    """Copy the coordinator's studies, results and audit log. It may keep running."""

    back_up_database(StateDirectory.from_path().path, file)
    print(f"Wrote {file}. Keys are not in it: keep a copy of the home's keys folder apart.")


def restore(file: Annotated[Path, Argument(help="A file from `suel backup`.")]) -> None:
    """Put a backup in the place of the coordinator's database. Stop the coordinator first."""

    backup_path = restore_database(StateDirectory.from_path().path, file)
    print(
        f"Restored {file}."
        + (f" The database that it replaced is in {backup_path}." if backup_path else "")
    )


def audit() -> None:
    """Print this home's audit log, a site's or the coordinator's, as lines of JSON."""

    home = StateDirectory.from_path().path
    if is_site := (site_log := home / AUDIT_LOG).is_file():
        print(site_log.read_text("utf-8"), end="")
    if not is_site or (home / DATABASE_FILENAME).exists():
        for entry in iter_audit_entries(home):
            print(json.dumps(entry))
