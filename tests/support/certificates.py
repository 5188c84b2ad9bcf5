"""Certificate authorities for tests, and the PEM files that they issue."""

from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


class Pair(NamedTuple):
    cert: Path
    key: Path

    def settings(self, prefix="tls_"):
        return {f"{prefix}cert_file": self.cert, f"{prefix}key_file": self.key}

    @property
    def options(self):
        return self.settings("")

    def take(self, other):
        """Renews these files with the other's contents."""
        for ours, theirs in zip(self, other):
            ours.write_bytes(theirs.read_bytes())


class Authority:
    """`file` has its certificate. One with a `parent` adds itself to each chain that it issues."""

    def __init__(self, folder, name, parent=None):
        self._folder, self._name, self._key = folder, _subject(name), _new_key()
        is_ca = x509.BasicConstraints(ca=True, path_length=None)
        pem = (parent or self)._sign(self._name, self._key, (-1, 1), is_ca)
        self._chain = pem if parent else b""
        self.file = folder / f"{name}.ca"
        self.file.write_bytes(pem)

    def issue(self, name, days=(-1, 1), key=None, password=None, host="127.0.0.1"):
        """A certificate for `name` and `host`, valid between these days from now."""
        key, pair = key or _new_key(), Pair(*(self._folder / f"{name}.{e}" for e in ("crt", "key")))
        names = x509.SubjectAlternativeName([x509.DNSName(name), x509.IPAddress(ip_address(host))])
        pair.cert.write_bytes(self._sign(_subject(name), key, days, names) + self._chain)
        lock = password or NoEncryption()
        pair.key.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, lock))
        return pair

    def _sign(self, subject, key, days, extension):
        start, end = (datetime.now(UTC) + timedelta(days=each) for each in days)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(self._name, subject, key.public_key(), serial, start, end)
        signed = builder.add_extension(extension, critical=False).sign(self._key, hashes.SHA256())
        return signed.public_bytes(Encoding.PEM)


def _new_key():
    return ec.generate_private_key(ec.SECP256R1())


def _subject(name):
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
