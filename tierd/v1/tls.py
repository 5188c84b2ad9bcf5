"""Reads and checks the PEM files of TLS, in the same way for the daemon and the client.

Each file is read once, and those same bytes are checked and then used. So a renewal that happens
in between cannot slip in a pair that nobody has checked.
"""

import os
import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

SCHEME = "tls://"  # The address of a daemon that serves gRPC with TLS starts with this.

_MAX_FILE_BYTES = 4 << 20
_BLOCK = re.compile(rb"-----BEGIN ([A-Z0-9 ]+)-----.*?-----END \1-----", re.DOTALL)
_END = b"-----END CERTIFICATE-----"
# gRPC loads other kinds of key too, but then fails every handshake. These are object ids in DER.
_KEY_KINDS = {
    "RSA": bytes.fromhex("06092a864886f70d010101"),
    "ECDSA P-256": bytes.fromhex("06082a8648ce3d030107"),
    "ECDSA P-384": bytes.fromhex("06052b81040022"),
}


class BadFile(ValueError):
    """A file cannot be used. The message names it, and says why."""


class File(NamedTuple):
    """A path, and the setting or option that gave it."""

    setting: str
    path: str

    def __str__(self) -> str:
        return f"{self.setting} ({self.path})"


@dataclass(frozen=True)
class Pems:
    """The PEM text of one end of a connection. A part that has no file is empty."""

    chain: bytes
    key: bytes = field(repr=False)
    authorities: bytes

    def load_into(self, context: ssl.SSLContext) -> None:
        """Makes the context show the chain, and trust the authorities."""
        if self.chain:
            with _as_file(self.chain + self.key) as path:
                context.load_cert_chain(path, password="")
        if self.authorities:
            with _as_file(self.authorities) as path:
                context.load_verify_locations(path)


class Files(NamedTuple):
    """The files of one end of a connection. Without `key`, the key is in `cert`."""

    cert: File | None
    key: File | None
    ca: File | None

    def read(self) -> Pems:
        """Raises BadFile. If a file cannot be read, the OSError is its cause."""
        chain, key = _read(self.cert, b"CERTIFICATE"), _read(self.key or self.cert, b"PRIVATE KEY")
        if b" ENCRYPTED " in key or b",ENCRYPTED" in key:
            raise BadFile(f"the key in {self.key or self.cert} has a password: remove it")
        return Pems(chain, key, _read(self.ca, b"CERTIFICATE"))

    def check(self, pems: Pems) -> None:
        """Raises BadFile unless OpenSSL takes all the parts, and the key is the certificate's."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        for file, part in (
            (self.ca, Pems(b"", b"", pems.authorities)),
            (self.cert, Pems(b"", b"", pems.chain)),
            (self.key or self.cert, pems),
        ):
            try:
                part.load_into(context)
            except ssl.SSLError as error:
                if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                    raise BadFile(
                        f"{file} does not hold the key that matches the first certificate in "
                        f"{self.cert}"
                    ) from None
                if error.reason and error.reason.endswith(("_TOO_SMALL", "_TOO_WEAK")):
                    raise BadFile(f"{self.cert} is too weak: {error.reason}") from None
                raise BadFile(f"{file} is damaged: {error}") from None
            except OSError as error:
                raise BadFile(f"cannot check {file}: {error.strerror}") from error

    def check_for_grpc(self, pems: Pems) -> None:
        """Raises BadFile if there is a certificate, and gRPC cannot sign with its kind of key."""
        if not pems.chain:
            return
        try:
            certificate = first_certificate(pems)
        except ssl.SSLError as error:
            raise BadFile(f"cannot use {self.cert}: {error}") from None
        if not any(kind in certificate for kind in _KEY_KINDS.values()):
            raise BadFile(
                f"{self.cert} has a kind of key that gRPC cannot use: use one of "
                f"{', '.join(_KEY_KINDS)}"
            )


def first_certificate(pems: Pems) -> bytes:
    """Returns this end's own certificate, without the rest of its chain, in DER."""
    first = pems.chain[pems.chain.find(b"-----BEGIN CERTIFICATE") :].partition(_END)[0] + _END
    try:
        return ssl.PEM_cert_to_DER_cert(first.decode())
    except ValueError:
        raise ssl.SSLError("it has no plain CERTIFICATE block") from None


def _read(file: File | None, label: bytes) -> bytes:
    """Returns the blocks whose label ends in this, without the text and white space around them."""
    if not file:
        return b""
    try:
        with open(file.path, "rb") as opened:
            text = opened.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadFile(f"cannot read {file}: {error.strerror}") from error
    if len(text) > _MAX_FILE_BYTES:
        raise BadFile(f"{file} is over the limit of 4Mi")
    blocks = list(_BLOCK.finditer(text))
    if len(blocks) != text.count(b"-----BEGIN"):
        raise BadFile(f"{file} is cut off: a BEGIN line has no END line")
    if not (wanted := [block[0] for block in blocks if block[1].endswith(label)]):
        raise BadFile(f"{file} holds no {label.decode().lower()} in PEM format")
    return b"".join(line.strip() + b"\n" for block in wanted for line in block.splitlines())


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """Python's ssl takes a key only from a path. This one is in memory, and so on no disk."""
    with open(os.memfd_create("pem"), "wb") as file:
        file.write(data)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"
