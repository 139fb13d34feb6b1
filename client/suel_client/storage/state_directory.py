"""A party's state directory (`SUEL_HOME`), its private keys, and the roster that selects one."""

import os
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path

from suel.errors import InputError, RefusedError
from suel.files import open_atomic, translate_write_errors
from suel_proto.crypto.identity import Identity, PartyCertificate
from suel_proto.crypto.trust_store import TrustStore, cards_from_toml

MAX_TEXT_BYTES = 4 << 20


@dataclass(frozen=True)
class ConsortiumMember:
    """Holds what a party needs to connect: its identity, the roster that lists it, and its home."""

    identity: Identity
    roster: TrustStore
    home: StateDirectory

    @property
    def name(self) -> str:
        """Return the party's name on the roster."""
        return self.identity.name


@dataclass(frozen=True)
class StateDirectory:
    """Gives access to a party's home: the directory at `path` with its keys and databases."""

    path: Path

    @classmethod
    def from_path(cls, path: str | Path | None = None) -> StateDirectory:
        """Return the directory at `path`, else at `SUEL_HOME`, else at the platform's default."""
        return cls(Path(path or os.environ.get("SUEL_HOME") or user_data_path("suel", False)))

    def get_key_path(self, identity: Identity) -> Path:
        """Return the path of the PEM file with the private key and certificate of `identity`."""
        return self.path / "keys" / f"{identity.card.digest.hex()[:16]}.pem"

    def save_identity(self, identity: Identity) -> None:
        """Write `identity` to a key file that only its owner can read.

        Older keys are kept, so that a party can still work while its new card is distributed.
        """
        with translate_write_errors(f"in {self.path}", "Set SUEL_HOME to another folder."):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            (self.path / "keys").mkdir(mode=0o700, exist_ok=True)
        with open_atomic(self.get_key_path(identity), private=True) as key_file:
            key_file.write(identity.to_pem())

    def load_identities(self) -> list[Identity]:
        """Return the identities of all key files in the directory, oldest first."""
        key_paths = sorted(self.path.glob("keys/*.pem"), key=lambda path: path.stat().st_mtime_ns)
        return [_read_identity(path) for path in key_paths]

    def load_site_member(self, roster: TrustStore) -> ConsortiumMember:
        """Return the site on `roster` whose key is here. Raise unless there is exactly one."""
        identities = self._find_identities(list(roster.sites.values()))
        if len(identities) > 1:
            site_names = " and ".join(identity.name for identity in identities)
            raise InputError(
                f"{self.path} holds the keys of {site_names}. "
                "Give each site a SUEL_HOME of its own."
            )
        if identities:
            return ConsortiumMember(identities[0], roster, self)
        if names := sorted({identity.name for identity in self.load_identities()}):
            raise RefusedError(
                f"The key of {' or '.join(names)} is not on the roster as a site. Send your card "
                "to the roster's keeper, and use the roster that you get back."
            )
        raise InputError(f"{self.path} holds no key. Run `suel init NAME`, or set SUEL_HOME.")

    def load_coordinator_member(self, roster: TrustStore) -> ConsortiumMember:
        """Return the coordinator of `roster`. Raise RefusedError if its key is not here."""
        identities = self._find_identities([roster.coordinator])
        if not identities:
            raise RefusedError(
                f"{self.path} does not hold the key of the roster's coordinator, "
                f"{roster.coordinator.name}. Set SUEL_HOME to the home that made its card."
            )
        return ConsortiumMember(identities[0], roster, self)

    def load_any_member(self, roster: TrustStore) -> ConsortiumMember:
        """Return the coordinator of `roster` if its key is here, or else the site whose key is."""
        if self._find_identities([roster.coordinator]):
            return self.load_coordinator_member(roster)
        return self.load_site_member(roster)

    def _find_identities(self, cards: list[PartyCertificate]) -> list[Identity]:
        """Return the stored identities whose certificates are among `cards`."""
        digests = {card.digest for card in cards}
        return [identity for identity in self.load_identities() if identity.card.digest in digests]


def read_config_text(path: str | Path, remedy: str) -> str:
    """Return the text of the UTF-8 settings file at `path`, which may have up to 4 MiB.

    Raises InputError if it cannot be read, with the advice `remedy` at the end of the message.
    """
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. {remedy}") from error
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is above the limit of 4 MiB. {remedy}")
    return text


def read_cards(path: str | Path) -> list[PartyCertificate]:
    """Return the party certificates in the card file or roster file at `path`."""
    text = read_config_text(
        path, "`suel init` writes a card, and `suel roster` the file for --roster."
    )
    try:
        return list(cards_from_toml(text))
    except InputError as error:
        raise InputError(f"Cannot use {path}. {error}") from None


def read_roster(path: str | Path) -> TrustStore:
    """Return the roster in the TOML file at `path`."""
    return TrustStore.from_cards(read_cards(path))


def _read_identity(path: Path) -> Identity:
    """Return the identity in the PEM file at `path`. Raise if other users can access the file."""
    try:
        if os.name == "posix" and path.stat().st_mode & 0o077:
            raise RefusedError(f"Others can read the private key {path}. Run `chmod 600` on it.")
        return Identity.from_pem(path.read_bytes())
    except OSError, ValueError, TypeError:
        raise InputError(
            f"Cannot read the key {path}. Restore it, or delete it and run `suel init`."
        ) from None
