"""The pairwise keys of one attempt, and the ciphers, generators and masks derived from them."""

import json
from collections.abc import Iterator, Mapping
from hmac import compare_digest

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from suel.errors import RefusedError
from suel_proto.mpc import field
from suel_proto.mpc.field import Words
from suel_proto.mpc.prf import AesCtrPrg


class AeadCipher:
    """AES-GCM for one direction between two sites.

    The nonce is a counter, so each frame decrypts only once and only in order.
    """

    def __init__(self, key: bytes, sender: str) -> None:
        """Start at the first nonce of `key`. The name `sender` is used only in error messages."""
        self._cipher = AESGCM(key)
        self._sender = sender
        self._nonce_counter = 0

    def encrypt_frame(self, plaintext: bytes | memoryview, associated_data: bytes) -> bytes:
        """Encrypt the next frame's `plaintext`, and authenticate it with `associated_data`."""
        return self._cipher.encrypt(self._generate_nonce(), plaintext, associated_data)

    def decrypt_frame(self, ciphertext: bytes, associated_data: bytes) -> bytes:
        """Decrypt the next frame's `ciphertext`, or raise RefusedError if authentication fails."""
        try:
            return self._cipher.decrypt(self._generate_nonce(), ciphertext, associated_data)
        except InvalidTag:
            raise RefusedError(
                f"A frame from {self._sender} was altered, dropped or replayed on its way. "
                "Have the coordinator checked before you try again."
            ) from None

    def _generate_nonce(self) -> bytes:
        """Increment the frame counter, and return it as a 12-byte nonce."""
        self._nonce_counter += 1
        return self._nonce_counter.to_bytes(12, "big")


class PairwiseKeys:
    """The secrets that one party shares with each peer. Each key can be derived only once.

    Attributes:
        me: The local party's name.
        peers: The parties with which it shares a secret.
        transcript_hash: The hash of the entire handshake, to which every derived key is bound.
    """

    def __init__(self, me: str, secrets: Mapping[str, bytes], transcript_hash: bytes) -> None:
        """Store the Diffie-Hellman `secrets` of the party `me`, keyed by peer."""
        self.me = me
        self.peers = tuple(secrets)
        self.transcript_hash = transcript_hash
        self._secrets = secrets
        self._used_labels: set[bytes] = set()

    def derive_confirmation_tag(self, peer: str) -> bytes:
        """Return the tag that proves to `peer` that this party derived the same keys."""
        return self._derive_key("confirmation", self.me, peer)

    def check_confirmation_tag(self, peer: str, tag: bytes) -> None:
        """Raise RefusedError unless `tag` proves that `peer` derived the same keys."""
        if not compare_digest(tag, self._derive_key("confirmation", peer, self.me)):
            raise RefusedError(
                f"{peer} and {self.me} were shown different keys. "
                "Have the coordinator checked before you try again."
            )

    def derive_cipher(self, sender: str, receiver: str) -> AeadCipher:
        """Return the cipher for frames from `sender` to `receiver`, one of which is this party."""
        return AeadCipher(self._derive_key("seal", sender, receiver), sender)

    def derive_prg(self, purpose: str, sender: str, receiver: str) -> AesCtrPrg:
        """Return the pseudorandom generator that `sender` and `receiver` share for `purpose`."""
        return AesCtrPrg(self._derive_key(f"stream {purpose}", sender, receiver))

    def iter_mask_prgs(self, sum_label: str) -> Iterator[tuple[AesCtrPrg, bool]]:
        """Yield, for each peer, the generator of their mask in the secure sum named `sum_label`.

        Each comes with True if this party adds the mask, and False if it subtracts it. The peer
        does the opposite.
        """
        for peer in self.peers:
            yield self.derive_prg(f"mask {sum_label}", *sorted([self.me, peer])), self.me < peer

    def mask_residues(self, sum_label: str, residues: Words) -> Words:
        """Return (primes, n) `residues` plus pairwise masks that cancel in the sum over parties.

        `sum_label` names the secure sum, and must be unique within the attempt.
        """
        masked = residues.copy()
        primes = field.get_primes(len(residues))
        for prg, is_added in self.iter_mask_prgs(sum_label):
            mask = field.sample_uniform(prg, residues.shape)
            masked += mask if is_added else primes - mask
        return field.reduce_in_place(masked)

    def _derive_key(self, purpose: str, sender: str, receiver: str) -> bytes:
        """Derive the 32-byte key for `purpose` from `sender` to `receiver`, with HKDF.

        Raises RuntimeError if that key has been derived before.
        """
        label = json.dumps([purpose, sender, receiver]).encode()
        if label in self._used_labels:
            raise RuntimeError(f"The key with {label=} was derived twice, which would leak scores.")
        self._used_labels.add(label)
        peer = receiver if sender == self.me else sender
        return HKDF(hashes.SHA256(), 32, self.transcript_hash, label).derive(self._secrets[peer])
