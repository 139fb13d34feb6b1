"""A party's P-256 private key and self-signed certificate.

The user docs call a party's certificate, with the coordinator's address if any, its card.
"""

import re
import secrets
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from hashlib import sha256

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from suel.errors import InputError, RefusedError

# The DNS name in every certificate. The coordinator is authenticated by its pinned certificate, not
# by its host name, so an IP address, an alias and a tunnel all work.
TLS_NAME = "suel.invalid"
VALID_DAYS = 3 * 365
EXPIRY_WARNING_PERIOD = timedelta(days=30)

NAME_PATTERN = re.compile(r"\w([\w .@+-]*\w)?")
MAX_NAME_BYTES = 64
_SIGNATURE_ALGORITHM = ec.ECDSA(hashes.SHA256())


def check_name(name: str, kind: str) -> str:
    """Return `name` if it is valid for a `kind` ("party" or "study"), or else raise InputError."""
    if not NAME_PATTERN.fullmatch(name) or len(name.encode()) > MAX_NAME_BYTES:
        raise InputError(
            f"{name[:80]!r} cannot name a {kind}. Use up to {MAX_NAME_BYTES} letters and digits, "
            "with . _ - + @ or spaces between them."
        )
    return name


@dataclass(frozen=True)
class PartyCertificate:
    """A party's card: the public half of its `Identity`.

    Attributes:
        certificate: The party's self-signed X.509 certificate.
        address: The coordinator's HOST:PORT, or None for a site.
    """

    certificate: x509.Certificate
    address: str | None = None

    @cached_property
    def name(self) -> str:
        """Return the party's name, which is the certificate's common name."""
        return str(self.certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value)

    @property
    def pem(self) -> bytes:
        """Return the certificate in PEM format."""
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    @cached_property
    def digest(self) -> bytes:
        """Return the SHA-256 of the DER-encoded certificate."""
        return sha256(self.certificate.public_bytes(serialization.Encoding.DER)).digest()

    @property
    def expiry_time(self) -> datetime:
        """Return the end of the certificate's validity period, in UTC."""
        return self.certificate.not_valid_after_utc

    def check_validity_period(self, now: datetime) -> None:
        """Raise RefusedError if the certificate is expired or not yet valid at the time `now`."""
        if self.expiry_time <= now:
            raise RefusedError(
                f"The certificate of {self.name} expired {self._format_renewal_advice()}"
            )
        start = self.certificate.not_valid_before_utc
        if now < start:
            raise RefusedError(
                f"The certificate of {self.name} is valid from {start:%Y-%m-%d %H:%M} UTC, and the "
                f"clock here says {now:%Y-%m-%d %H:%M}. Set whichever clock is wrong: this "
                "machine's, or that of the one that made the key."
            )

    def get_expiry_warning(self, now: datetime) -> str | None:
        """Return a warning if at `now` the certificate is not yet valid or near expiry, or None."""
        if now < self.certificate.not_valid_before_utc:
            return f"The certificate of {self.name} is not valid yet. Check this machine's clock."
        if self.expiry_time > now + EXPIRY_WARNING_PERIOD:
            return None
        return f"The certificate of {self.name} runs out {self._format_renewal_advice()}"

    def verify_signature(self, signature: bytes, body: bytes) -> None:
        """Raise RefusedError unless `signature` is this party's ECDSA signature of `body`."""
        key = self.certificate.public_key()
        assert isinstance(key, ec.EllipticCurvePublicKey)
        try:
            key.verify(signature, body, _SIGNATURE_ALGORITHM)
        except InvalidSignature:
            raise RefusedError(
                f"The signature of {self.name} does not fit these terms, participants and keys. "
                "Compare roster fingerprints, and have the coordinator checked."
            ) from None

    def _format_renewal_advice(self) -> str:
        """Return the end of an expiry message: the date, and how to rotate the key."""
        return (
            f"on {self.expiry_time:%Y-%m-%d}. Its owner should run `suel init --rotate` and have "
            "the new card put on the roster."
        )


@dataclass(frozen=True)
class Identity:
    """A party's private key and its self-signed certificate."""

    certificate: x509.Certificate
    private_key: ec.EllipticCurvePrivateKey = field(repr=False)

    @classmethod
    def generate_self_signed(cls, name: str, *, now: datetime | None = None) -> Identity:
        """Generate a P-256 key and a certificate for the party `name`, valid for VALID_DAYS.

        `now` defaults to the current time. Validity starts a day earlier, to allow for clock skew.
        """
        now = now or datetime.now(UTC)
        key = ec.generate_private_key(ec.SECP256R1())
        common_name = x509.NameAttribute(NameOID.COMMON_NAME, check_name(name, "party"))
        # TLS looks up a trusted certificate by subject, so a rotated key needs a new subject.
        serial_number = x509.NameAttribute(NameOID.SERIAL_NUMBER, secrets.token_hex(4))
        subject = x509.Name([common_name, serial_number])
        # With any wider key usage, a pinned certificate could issue one in another party's name.
        signatures_only = x509.KeyUsage(True, *[False] * 8)
        certificate = (
            x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + timedelta(days=VALID_DAYS))
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(signatures_only, critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
            .sign(key, hashes.SHA256())
        )
        return cls(certificate, key)

    @classmethod
    def from_pem(cls, data: bytes) -> Identity:
        """Load an identity from `data`, which has an unencrypted PEM key and a PEM certificate."""
        key = serialization.load_pem_private_key(data, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError(f"Expected an elliptic-curve private key, got {type(key).__name__}.")
        return cls(x509.load_pem_x509_certificate(data), key)

    @property
    def card(self) -> PartyCertificate:
        """Return the public certificate, without an address."""
        return PartyCertificate(self.certificate)

    @property
    def name(self) -> str:
        """Return the party's name."""
        return self.card.name

    def export_key_pem(self) -> bytes:
        """Return the private key as unencrypted PKCS #8 PEM."""
        return self.private_key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def to_pem(self) -> bytes:
        """Return the unencrypted private key followed by the certificate, both in PEM format."""
        return self.export_key_pem() + self.card.pem

    def sign_message(self, body: bytes) -> bytes:
        """Return the ECDSA signature of `body`, with SHA-256."""
        return self.private_key.sign(body, _SIGNATURE_ALGORITHM)
