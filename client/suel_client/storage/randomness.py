"""The source of every secret that affects a study's result."""

import secrets
from collections.abc import Callable

# Returns a new 32-byte secret on each call. The argument names the secret's purpose.
type SecretGenerator = Callable[[str], bytes]


def generate_os_secret(purpose: str) -> bytes:
    """Return 32 bytes from the operating system, for any `purpose`."""
    return secrets.token_bytes(32)
