"""The keys that a daemon was given: reading their files, and encrypting small records with them.

This file does not need the `cryptography` package until it has a key to load.
"""

import base64
import codecs
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from tierd.core.errors import StartError

if TYPE_CHECKING:
    from tierd.runtime.cipher import Key

MIN_KEY_BYTES = 32
MAX_KEY_FILE_BYTES = 4096
CLEAR = "clear"  # This stands in for a key's id, for what is stored without encryption.
_MAGIC = b"tierdenc\1"  # The last byte is the format's version.
_HEAD = struct.Struct("9s8s32s")  # A record starts with the magic, its key's id and its salt.
_HOW = "make one with `openssl rand -base64 32`"


class UnknownKey(ValueError):
    """A record was encrypted with a key that the keyring lacks. The argument is the key's id."""


class Keyring:
    """The key to write with, if there is one, and all keys to read with."""

    def __init__(
        self, current: "Key | None" = None, old: Sequence["Key"] = (), reads_clear: bool = True
    ) -> None:
        self.current, self.reads_clear = current, reads_clear
        self.keys = {key.id: key for key in (current, *old) if key}  # The current one is first.
        self.current_id = current.id.hex() if current else ""
        self.writes_as = self.current_id or CLEAR

    @classmethod
    def load(cls, key_file: Path | None, old_files: Sequence[Path], reads_clear: bool) -> Self:
        """Raises StartError. It blocks."""
        current = _load_key("encryption.key_file", key_file) if key_file else None
        old = [_load_key("encryption.old_key_files", path) for path in old_files]
        return cls(current, old, reads_clear)

    def wrap(self, label: bytes, data: bytes) -> bytes:
        """Encrypts a record that `unwrap` will be asked for by this label, if there is a key."""
        if not self.current:
            return data
        batch = self.current.new_batch("record")
        return _HEAD.pack(_MAGIC, self.current.id, batch.salt) + batch.encrypt_record(
            0, label, data
        )

    def unwrap(self, label: bytes, stored: bytes) -> bytes:
        """Raises ValueError for damage, forgery, an unknown key, or clear text that is refused."""
        if not (stored.startswith(_MAGIC) and len(stored) >= _HEAD.size):
            if not self.reads_clear:
                raise ValueError("it is not encrypted")
            return stored
        _, id, salt = _HEAD.unpack_from(stored)
        if not (key := self.keys.get(id)):
            raise UnknownKey(id.hex())
        return key.batch("record", salt).decrypt_record(0, label, memoryview(stored)[_HEAD.size :])


def _load_key(setting: str, path: Path) -> "Key":
    try:
        from tierd.runtime.cipher import Key
    except ModuleNotFoundError:
        problem = f"{setting} needs the encryption extra: install tierd[encryption]"
        raise StartError(problem) from None
    try:
        with path.open("rb") as file:
            return Key(parse_key(file.read(MAX_KEY_FILE_BYTES + 1)))
    except OSError as error:
        raise StartError(f"cannot read {setting}, {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartError(f"{setting}, {path}, {error}") from None


def parse_key(content: bytes) -> bytes:
    """Text is base64, and anything else is the key itself. Random bytes are never all text."""
    if len(content) > MAX_KEY_FILE_BYTES:
        raise ValueError(f"has over {MAX_KEY_FILE_BYTES} bytes, so it is no key: {_HOW}")
    if re.fullmatch(rb"(\xff\xfe([\s -~]\0)*|\xfe\xff(\0[\s -~])*)", content):
        raise ValueError("is UTF-16 text: save it as UTF-8")
    if re.fullmatch(rb"[\s -~]*", text := content.removeprefix(codecs.BOM_UTF8)):
        text = b"".join(text.split()).rstrip(b"=")
        try:
            content = base64.b64decode(text + b"=" * (-len(text) % 4), b"-_", validate=True)
        except ValueError:
            raise ValueError(f"holds text that is not base64: {_HOW}") from None
    if len(content) < MIN_KEY_BYTES:
        raise ValueError(f"holds a key of {len(content)} bytes, and needs {MIN_KEY_BYTES}: {_HOW}")
    return content
