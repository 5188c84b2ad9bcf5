"""AES-256-GCM, under keys that are derived from a master key. It needs the `cryptography` package.

No nonce may repeat under one key, even after a crash, from a restored snapshot, or on another node.
So nothing here keeps a counter. Each batch that is written gets a key of its own, derived from 32
fresh random bytes, and a nonce is only a position in that batch.
"""

import secrets
import struct
import threading
from collections.abc import Iterable
from hashlib import blake2b

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import (
    AEADDecryptionContext,
    AEADEncryptionContext,
    Cipher,
    algorithms,
    modes,
)
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

_NONCE = struct.Struct("<IQ")  # It has one of the next two numbers, and then the position.
_BLOCK, _RECORD = 0, 1
_CHUNK_BYTES = 256 << 10  # Decrypted bytes stay in the processor's cache until they are copied.


class _Scratch(threading.local):
    """Each thread's own buffer for one chunk."""

    def __init__(self) -> None:
        self.view = memoryview(bytearray(_CHUNK_BYTES))


_scratch = _Scratch()


class Batch:
    """The key of some blocks that are written together. Any thread may use it.

    Each position may be encrypted once as a block, and once as a record. A `label` is authenticated
    but not stored, so bytes decrypt only for a reader who expects that same label.
    """

    def __init__(self, secret: bytes, salt: bytes) -> None:
        self.salt = salt
        self._aes, self._records = algorithms.AES(secret), AESGCM(secret)

    def encryptor(self, position: int, label: bytes) -> AEADEncryptionContext:
        """Starts a block. Pass its bytes to `update_into`, call `finalize`, and store the `tag`."""
        context = Cipher(self._aes, modes.GCM(_NONCE.pack(_BLOCK, position))).encryptor()
        context.authenticate_additional_data(label)
        return context

    def decryptor(self, position: int, label: bytes, tag: bytes) -> AEADDecryptionContext:
        """Starts a block. Nobody may see what `update_into` gives, until `is_authentic` says so."""
        context = Cipher(self._aes, modes.GCM(_NONCE.pack(_BLOCK, position), tag)).decryptor()
        context.authenticate_additional_data(label)
        return context

    @staticmethod
    def is_authentic(context: AEADDecryptionContext) -> bool:
        try:
            context.finalize()
        except InvalidTag:
            return False
        return True

    def decrypt(self, position: int, label: bytes, tag: bytes, parts: Iterable[memoryview]) -> bool:
        """Decrypts a whole block in place, and says if it is authentic."""
        context = self.decryptor(position, label, tag)
        scratch = _scratch.view  # The library refuses an output that overlaps its input.
        for part in parts:
            for start in range(0, len(part), _CHUNK_BYTES):
                chunk = part[start : start + _CHUNK_BYTES]
                chunk[:] = scratch[: context.update_into(chunk, scratch)]
        return self.is_authentic(context)

    def encrypt_record(self, position: int, label: bytes, data: bytes) -> bytes:
        """Returns the encrypted data, followed by its tag."""
        return self._records.encrypt(_NONCE.pack(_RECORD, position), data, label)

    def decrypt_record(self, position: int, label: bytes, stored: bytes | memoryview) -> bytes:
        """Raises ValueError unless it is authentic."""
        try:
            return self._records.decrypt(_NONCE.pack(_RECORD, position), stored, label)
        except InvalidTag:
            raise ValueError("it is damaged or forged") from None


class Key:
    """A master key, which is used only to derive others."""

    def __init__(self, master: bytes) -> None:
        self._master = master
        self.id = self._derive("id")[:8]  # It is stored in clear text, and reveals nothing.
        self._naming = self._derive("names")

    def name(self, what: bytes, size: int) -> str:
        """A keyed hash of `size` bytes, in hexadecimal. Without the key, it confirms no guess."""
        return blake2b(what, digest_size=size, key=self._naming).hexdigest()

    def new_batch(self, purpose: str) -> Batch:
        return self.batch(purpose, secrets.token_bytes(32))

    def batch(self, purpose: str, salt: bytes) -> Batch:
        """The batch that has this salt. What one purpose has written is of no use to another."""
        return Batch(self._derive(purpose, salt), salt)

    def _derive(self, purpose: str, salt: bytes | None = None) -> bytes:
        return HKDF(SHA256(), 32, salt, f"tierd 1 {purpose}".encode()).derive(self._master)
