"""AES on NumPy arrays: as a pseudorandom generator, a pseudorandom function and a hash.

A block is 128 bits, stored as two uint64 words on the last axis.
"""

import secrets
from hashlib import sha256

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from suel_proto.mpc.field import Words


class AesCtrPrg:
    """A pseudorandom generator (PRG): the AES-256-CTR keystream. It never repeats its output."""

    def __init__(self, key: bytes) -> None:
        """Start the keystream of the 32-byte `key` at counter 0."""
        self._cipher = Cipher(algorithms.AES256(key), modes.CTR(bytes(16))).encryptor()

    @classmethod
    def from_random_key(cls) -> AesCtrPrg:
        """Return a generator with a new key from the operating system's secure random source."""
        return cls(secrets.token_bytes(32))

    def generate_words(self, word_count: int) -> Words:
        """Return the next `word_count` 64-bit words of the keystream, as a read-only array."""
        return np.frombuffer(self._cipher.update(bytes(8 * word_count)), "<u8")


class AesPrf:
    """A pseudorandom function (PRF) on blocks: AES-128 under a key for one purpose."""

    def __init__(self, secret: bytes, purpose: str) -> None:
        """Derive the key by hashing `secret` with the domain separation label `purpose`."""
        key = sha256(secret + purpose.encode()).digest()[:16]
        self._cipher = Cipher(algorithms.AES128(key), modes.ECB()).encryptor()

    def __call__(self, blocks: Words) -> Words:
        """Encrypt each of the (…, 2) `blocks` independently, and return them in the same shape."""
        plaintext = np.ascontiguousarray(blocks, "<u8").reshape(-1).view(np.uint8)
        # update_into requires space for one extra block.
        ciphertext = np.empty(len(plaintext) + 16, np.uint8)
        self._cipher.update_into(plaintext.data, ciphertext.data)
        return ciphertext[:-16].view("<u8").reshape(blocks.shape)

    def hash_blocks(self, initial_state: Words, messages: Words) -> Words:
        """Hash n `messages` of k blocks each, shaped (k, n, 2), to (n, 2) digests.

        It chains the Matyas-Meyer-Oseas function π(x) ⊕ x from the (n, 2) `initial_state`. That is
        correlation robust even if the key is public (Guo, Katz, Wang and Yu, 2020).
        """
        state = initial_state
        for blocks in messages:
            state = state ^ blocks
            state ^= self(state)
        return state
