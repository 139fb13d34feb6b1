"""The errors that suel raises. Each message names the cause and the remedy."""


class SuelError(Exception):
    """The base class of every error whose message is meant for the user.

    Attributes:
        exit_code: The exit status of a command that fails with this error.
        is_relayed: Whether the error only repeats another party's, which has the details.
    """

    exit_code = 1
    is_relayed = False


class InputError(SuelError, ValueError):
    """A table, file or option cannot be used as given."""

    exit_code = 2


class NoRowsError(InputError):
    """A table has no rows, which is allowed only for one site's part of a batch of new rows."""


class RefusedError(SuelError):
    """A policy, a limit or an identity check rejected the operation."""

    exit_code = 3


class PeerError(SuelError):
    """Another party or the network failed."""

    exit_code = 4
