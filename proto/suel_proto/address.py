"""Parsing and validation of the coordinator's HOST:PORT address."""

import re
from ipaddress import ip_address

from suel.errors import InputError


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of "HOST:PORT" or "[IPv6]:PORT", or else raise InputError."""
    match = re.fullmatch(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise InputError(f"{address!r} is not HOST:PORT. Write it like suel.example.org:7443.")
    return match[1] or match[2], int(match[3])


def check_connect_address(address: str) -> None:
    """Raise InputError if `address` is malformed, or has a wildcard host or port 0."""
    host, port = split_address(address)
    if not port or not host.strip("0.:"):
        raise InputError(
            f"Sites cannot dial {address}. Give a name or address, and a port, at which they reach "
            "the coordinator. An address to listen on goes to `suel serve --listen`."
        )


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback IP address or "localhost", without a DNS lookup."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
