"""The options of commands that concern a study. None means that an option was not given."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from suel.constants import Match, Privacy, Split
from suel_tools.commands import options as opt
from suel_tools.commands.option_groups import expand_option_groups

DEFAULT_ROSTER = Path("consortium.toml")

RosterFile = Annotated[Path, Option("--roster", metavar="FILE", help="The consortium's roster.")]


def _make_term_option(flag: str, metavar: str | None, help: str) -> Any:
    """Return the typer option `flag`, listed in the help section "Terms"."""
    return Option(flag, metavar=metavar, help=help, rich_help_panel="Terms")


@expand_option_groups(fitting=opt.collect_model_options)
def collect_term_options(
    *,
    terms_file: Annotated[
        Path | None, _make_term_option("--terms", "FILE", "A terms file. Options override it.")
    ] = None,
    split: Annotated[
        Split | None,
        _make_term_option("--split", None, "What sites hold apart. The default is columns."),
    ] = None,
    privacy: Annotated[
        Privacy | None,
        _make_term_option(
            "--privacy", None, "With scores, the coordinator sees them. The default is secure."
        ),
    ] = None,
    epsilon: Annotated[
        float | None,
        _make_term_option("--epsilon", "E", "The privacy cost. The default is 1; less hides more."),
    ] = None,
    label_epsilon: Annotated[
        float | None,
        _make_term_option(
            "--label-epsilon", "E", "The further cost of labels. The default is --epsilon."
        ),
    ] = None,
    exact: Annotated[
        bool, _make_term_option("--exact", None, "Add no noise: for data that is not about people.")
    ] = False,
    match: Annotated[
        Match | None,
        _make_term_option("--match", None, "How rows are matched by ID. The default is same."),
    ] = None,
    cohort: Annotated[
        Path | None,
        _make_term_option("--cohort", "FILE", "The public list of IDs for --match cohort."),
    ] = None,
    fold_ids: Annotated[
        bool,
        _make_term_option("--fold-ids", None, "Match IDs whatever their case and punctuation."),
    ] = False,
    participants: Annotated[
        str | None,
        _make_term_option("--participants", "A,B", "Who takes part. The default is every site."),
    ] = None,
    joint_scores: Annotated[
        bool,
        _make_term_option("--joint-scores", None, "Compute each row's combined score together."),
    ] = False,
    decodable_scores: Annotated[
        bool,
        _make_term_option("--decodable-scores", None, "Add no noise to votes in joint scores."),
    ] = False,
    allow_similar: Annotated[
        bool,
        _make_term_option("--allow-similar", None, "Add no noise to a row's second joint score."),
    ] = False,
    timeout: Annotated[
        float | None,
        _make_term_option("--timeout", "SECONDS", "How long to wait. The default is a week."),
    ] = None,
    method: opt.MethodOption = None,
    fitting: dict[str, Any],
) -> dict[str, Any]:
    """Return the options for a study's terms as keywords for `suel_client.join`.

    An option that was not given is None, so that it does not override a terms file.
    """
    return {
        "terms": terms_file,
        "split": split,
        "privacy": privacy,
        "epsilon": epsilon,
        "label_epsilon": label_epsilon,
        "exact": exact or None,
        "match": match,
        "cohort": cohort,
        "fold_ids": fold_ids or None,
        "participants": participants and [name.strip() for name in participants.split(",")],
        "joint_scores": joint_scores or None,
        "allow_similar": allow_similar or None,
        "limits": {"decodable_scores": True} if decodable_scores else None,
        "timeout": timeout,
        "method": method,
        **fitting,
    }
