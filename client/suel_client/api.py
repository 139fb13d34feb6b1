"""The public functions of a site: `join`, `preview` and `budget`."""

from pathlib import Path
from typing import Any

from suel.errors import InputError
from suel_client.connection import background_loop
from suel_client.context_builder import build_study_context
from suel_client.data.outcome import Outcome
from suel_client.privacy.disclosure_report import DisclosureReport
from suel_client.runner import join_async, run_dry_run
from suel_client.storage.budget import Budget
from suel_client.storage.ledger import Ledger
from suel_client.storage.state_directory import StateDirectory
from suel_proto.config.fields import MAX_EPSILON


def join(table: Any, *, study: str, **options: Any) -> Outcome:
    """Join the study named `study`, block until it ends, and return this site's outcome.

    Args:
        table: Anything that `suel.fit` takes, or `Predictors`, or None for a helper.
        study: The name that all participants give.
        **options: `roster`, `home`, `terms`, `model`, `allow_drift`, `stored`, `progress` and any
            single term, as for `context_builder.build_study_context`.
    """
    context = build_study_context(study=study, **options)
    return background_loop.run_blocking(join_async(context, table))


def preview(table: Any, *, study: str, **options: Any) -> DisclosureReport:
    """Return what `join` would use, send and disclose with the same arguments.

    It makes no connection and records nothing.
    """
    return run_dry_run(build_study_context(study=study, **options), table)


def budget(*, home: str | Path | None = None, set: float | None = None) -> Budget:
    """Return the site's privacy budget and what its studies have spent.

    Args:
        home: The site's state directory, in place of `SUEL_HOME`.
        set: A new total ε, which is stored and written to the audit log first.
    """
    directory = StateDirectory.from_path(home)
    if not directory.load_identities():
        raise InputError(f"{directory.path} holds no key. Run `suel init NAME`, or set SUEL_HOME.")
    ledger = Ledger(directory.path)
    if set is not None:
        if not 0 <= set <= MAX_EPSILON:
            raise InputError(f"A budget cannot be {set}. Give a total ε from 0 to {MAX_EPSILON:,}.")
        ledger.set_budget(set)
    return ledger.read_budget()
