"""TLS for gRPC over TCP. Each new connection gets the certificates that are current then."""

from functools import partial

import grpc

from tierd.runtime.certificates import Certificates, file_of
from tierd.settings.schema import TlsSettings
from tierd.v1.tls import Files, Pems


async def load_credentials(settings: TlsSettings) -> grpc.ServerCredentials | None:
    """Returns None if TLS is off. Raises StartError."""
    if not settings.cert_file:
        return None
    files = Files(
        file_of("tls.cert_file", settings.cert_file),
        file_of("tls.key_file", settings.key_file),
        file_of("tls.client_ca_file", settings.client_ca_file),
    )
    certificates = Certificates(files, partial(_configuration, files))
    await certificates.load_and_follow(must_be_valid=True)
    given = certificates.current

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls this on a thread of its own before each handshake. None means no change."""
        nonlocal given
        given, before = certificates.current, given
        return None if given is before else given

    return grpc.dynamic_ssl_server_credentials(given, renewed, bool(settings.client_ca_file))


def _configuration(files: Files, pems: Pems) -> grpc.ServerCertificateConfiguration:
    files.check_for_grpc(pems)
    pairs = [(pems.key, pems.chain)]
    return grpc.ssl_server_certificate_configuration(pairs, pems.authorities or None)
