"""The rules that a study's configuration must satisfy once its defaults are resolved."""

from suel.constants import METHODS
from suel.errors import InputError, RefusedError
from suel_proto.config.fields import MIN_EPSILON, StudyFields

MAX_PARTIES = {"columns": 50, "rows": 200}


def check_field_compatibility(config: StudyFields) -> None:
    """Raise InputError for the first combination of fields in `config` that conflict."""
    is_row_split = config.split == "rows"
    non_participants = {*config.holders, *config.recipients} - {*config.participants}
    conflicts = [
        (
            bool(non_participants),
            f"{', '.join(sorted(non_participants))} cannot hold shares or receive scores without "
            "taking part. Add them to `participants`.",
        ),
        (
            METHODS[config.method].requires_rows and config.privacy == "secure",
            f"The {config.method} method needs the votes themselves, which a secure study never "
            "pools. Choose another method, or --privacy scores with --exact.",
        ),
        (
            METHODS[config.method].requires_rows and not config.exact,
            f"The {config.method} method reads the votes without noise, so its model would not be "
            "private. Choose another method, or --exact if the data is not about people.",
        ),
        (
            config.exact and bool(config.epsilon or config.label_epsilon),
            "An exact study has no noise, and so no ε. Drop `exact` or `epsilon`, from the "
            "options or the terms file.",
        ),
        (
            (config.label_epsilon or 1) < MIN_EPSILON,
            f"`label_epsilon` must be 0, or at least {MIN_EPSILON}. Change it.",
        ),
        (
            is_row_split and config.exact and config.transform == "rank",
            "Exact ranks do not add across sites, so this row split cannot use them. Choose "
            "another --transform, or drop --exact.",
        ),
        (
            is_row_split and (config.match != "same" or config.joint_scores or config.fold_ids),
            "In a row split each site has its own samples and scores them itself. Drop --match, "
            "--cohort, --fold-ids, --joint-scores and --model.",
        ),
        (
            bool(config.classes)
            and (config.method, config.transform, config.prevalence) != ("auto", "standard", None),
            "--method, --transform and --prevalence are for yes/no scores, not classes. Drop them.",
        ),
        (
            is_row_split and bool(config.holders),
            "A row split has no holders of shares. Drop `holders`.",
        ),
        (
            not (is_row_split or config.site_centring),
            "Only a row split has `site_centring`. Drop it.",
        ),
        (
            not is_row_split and config.quorum is not None,
            "Only a row split has a `quorum`. Drop it.",
        ),
        (
            (config.match == "cohort") != (config.cohort is not None),
            "--match cohort and --cohort FILE go together. Give both or neither.",
        ),
        (
            (config.quorum or 0) > len(config.participants),
            "`quorum` is more than the number of participants. Lower it.",
        ),
    ]
    for is_violated, message in conflicts:
        if is_violated:
            raise InputError(message)


def check_party_count(config: StudyFields) -> None:
    """Raise unless the number of participants in `config` is allowed and meets its privacy needs.

    Raises:
        RefusedError: If there are too many, or too few for secret sharing, noise or `min_sites`.
        InputError: If a secure column split does not have exactly 2t + 1 `holders`.
    """
    party_count = len(config.participants)
    max_parties = MAX_PARTIES[config.split]
    if not 2 <= party_count <= max_parties:
        raise RefusedError(
            f"A study split by {config.split} takes 2 to {max_parties} participants, not "
            f"{party_count}. Name them in the term `participants`, or use `suel fit` for one table."
        )
    _check_holder_count(config)
    _check_contributor_count(config)


def _check_holder_count(config: StudyFields) -> None:
    """Raise unless `config` has the parties needed to hold each kind of secret share it uses."""
    party_count = len(config.participants)
    threshold = config.collusion_threshold
    holder_count = 2 * threshold + 1
    is_secure = config.privacy == "secure"
    if is_secure and threshold < 1:
        raise RefusedError("A secure study needs `collusion` of at least 1. Raise it.")
    if is_secure and config.split == "columns":
        if party_count < holder_count:
            raise RefusedError(
                f"A secure column study with collusion {threshold} needs {holder_count} parties, "
                f"and this one has {party_count}. Add an independently run party with "
                "`suel join --helper`, or let every site ask for --privacy scores."
            )
        if len(config.holders) != holder_count:
            raise InputError(
                f"Collusion {threshold} needs exactly {holder_count} `holders`. Name that many."
            )
    if len(config.matching_parties) == 1 and not _can_skip_secret_sharing(config):
        alternative = ", or lower `collusion`" if threshold > 1 else ""
        raise RefusedError(
            f"This matching, or these joint scores, need {2 * max(threshold, 1) + 1} parties to "
            f"hold shares, and the study has {party_count}. Add one with `suel join --helper`"
            f"{alternative}."
        )


def _check_contributor_count(config: StudyFields) -> None:
    """Raise RefusedError if so few parties contribute to a sum that colluders could isolate one."""
    threshold = config.collusion_threshold
    min_party_count = len(config.participants) if config.quorum is None else config.quorum
    if config.adds_noise and config.count_honest_parties(min_party_count) < 1:
        raise RefusedError(
            f"With collusion {threshold}, {min_party_count} parties could take all the noise off a "
            "sum. Lower `collusion`, or raise any `quorum`."
        )
    requires_min_sites = (config.split == "rows" and config.exact) or config.joint_scores
    required_sites = max(2, config.min_sites)
    if requires_min_sites and min_party_count < required_sites:
        raise RefusedError(
            f"Sums over {min_party_count} sites would let {max(threshold, 1)} of them work out "
            f"another's part. This study needs {required_sites} sites with data, unless all agree "
            "to lower the term `limits.min_sites`."
        )


def _can_skip_secret_sharing(config: StudyFields) -> bool:
    """Return whether matching and joint scores are safe with a single holder.

    That holder is the first participant, and sees every input. This is safe only if `config` needs
    no shares, or if the study's outputs reveal those inputs to it anyway.
    """
    if not (config.joint_scores or config.match in ("any", "intersect")):
        return True
    first_party = config.participants[0]
    is_recipient = not config.recipients or first_party in config.recipients
    return len(config.participants) == 2 and is_recipient and not config.allows_missing_rows
