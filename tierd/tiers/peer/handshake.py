"""Each end of a peer connection proves that it has the cluster secret. See peer.proto."""

import hmac
import secrets
import ssl

from tierd.core.errors import StartError
from tierd.runtime.secret import Secret
from tierd.settings.cluster import ClusterSettings
from tierd.tiers.peer.channel import Channel, ProtocolError
from tierd.v1.peer_pb2 import PeerHello

_VERSION = 1
_NONCE_BYTES = 32
_HELLO_BYTES = 1024
_PEM_START, _PEM_END = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"


class WrongSecret(OSError):
    pass


class Handshake:
    def __init__(self, settings: ClusterSettings) -> None:
        assert settings.secret_file
        self.secret = Secret("cluster.secret_file", settings.secret_file)
        self._tls = _Tls(settings) if settings.tls_cert_file else None

    async def as_listener(self, channel: Channel) -> None:
        if self._tls:
            await channel.start_tls(self._tls.listener, server_side=True)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        await channel.send(PeerHello(version=_VERSION, nonce=nonce))
        theirs = await _hello(channel)
        transcript = nonce + theirs.nonce + (self._tls.certificate if self._tls else b"")
        if not hmac.compare_digest(theirs.proof, self._proof(b"caller", transcript)):
            await channel.send(PeerHello())
            raise WrongSecret("its cluster secret is not this node's")
        await channel.send(PeerHello(proof=self._proof(b"listener", transcript)))

    async def as_caller(self, channel: Channel) -> None:
        if self._tls:
            await channel.start_tls(self._tls.caller, server_side=False)
        nonce = secrets.token_bytes(_NONCE_BYTES)
        transcript = (await _hello(channel)).nonce + nonce
        if isinstance(channel.socket, ssl.SSLSocket):  # so that the proof cannot be relayed
            transcript += channel.socket.getpeercert(binary_form=True) or b""
        proof = self._proof(b"caller", transcript)
        await channel.send(PeerHello(version=_VERSION, nonce=nonce, proof=proof))
        theirs = await channel.receive(PeerHello, _HELLO_BYTES)
        if not hmac.compare_digest(theirs.proof, self._proof(b"listener", transcript)):
            raise WrongSecret("its cluster secret is not this node's")

    def _proof(self, role: bytes, transcript: bytes) -> bytes:
        if not self.secret.digest:
            raise WrongSecret("cluster.secret_file cannot be read")
        return hmac.digest(self.secret.digest, role + transcript, "sha256")


async def _hello(channel: Channel) -> PeerHello:
    hello = await channel.receive(PeerHello, _HELLO_BYTES)
    if hello.version != _VERSION or len(hello.nonce) != _NONCE_BYTES:
        raise ProtocolError(f"it speaks version {hello.version} of the protocol, not {_VERSION}")
    return hello


class _Tls:
    """Pods' addresses change, so a certificate's names are not checked; its signer is."""

    def __init__(self, settings: ClusterSettings) -> None:
        cert = settings.tls_cert_file
        assert cert
        self.listener = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.caller = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.caller.check_hostname = False
        self.caller.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        self.listener.minimum_version = self.caller.minimum_version = ssl.TLSVersion.TLSv1_3
        try:
            self.listener.load_cert_chain(cert, settings.tls_key_file, password="")
            self.caller.load_verify_locations(settings.tls_ca_file or cert)
            first = cert.read_text("utf-8-sig").partition(_PEM_START)[2].partition(_PEM_END)[0]
            self.certificate = ssl.PEM_cert_to_DER_cert(_PEM_START + first + _PEM_END)
        except (OSError, ValueError) as error:
            raise StartError(
                "cluster.tls_cert_file, tls_key_file and tls_ca_file must be PEM files that "
                f"exist, with a key that matches and has no password: {error}"
            ) from None
