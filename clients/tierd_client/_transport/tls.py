"""The client's side of TLS: its files, and the likely cause of a handshake that failed."""

import re

import grpc

from tierd.v1.tls import SCHEME, BadFile, Files, Pems
from tierd_client._transport.resources import SHORTAGES
from tierd_client.errors import InvalidArgument, OutOfResources

# gRPC tells why a connection failed only in the text of its error.
_NOT_CONNECTED = re.compile("failed to connect to all addresses")
_HUNG_UP = re.compile("socket closed|reset by peer|broken pipe|end of tcp|handshake read", re.I)
_WRONG_NAME = re.compile("not in peer certificate|hostname verification", re.I)
_ALERT = re.compile("_ALERT_|CERTIFICATE_REQUIRED")


class Tls:
    """One client's TLS options, and the last contents of its files that were good."""

    def __init__(self, files: Files, server_name: str) -> None:
        self._files, self._server_name = files, server_name
        self._good: Pems | None = None

    def read(self) -> Pems:
        """Returns what the files hold now. While they are bad, it returns what they held last."""
        try:
            if (pems := self._files.read()) != self._good:
                self._files.check(pems)
                self._files.check_for_grpc(pems)
                self._good = pems
            return pems
        except BadFile as error:
            if self._good:
                return self._good
            is_shortage = getattr(error.__cause__, "errno", 0) in SHORTAGES
            raise (OutOfResources if is_shortage else InvalidArgument)(str(error)) from None

    def open_channel(
        self, target: str, options: list[tuple[str, object]], pems: Pems
    ) -> grpc.Channel:
        if self._server_name:
            options = [*options, ("grpc.ssl_target_name_override", self._server_name)]
        parts = pems.authorities or None, pems.key or None, pems.chain or None
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(*parts), options)

    def likely_cause(self, details: str) -> str:
        """Returns what to change, or "" if gRPC's error does not look like one of TLS."""
        if not never_connected(details):
            return ""
        if "WRONG_VERSION_NUMBER" in details:
            return "it does not speak TLS: give the daemon tls.cert_file, or check the port"
        if _WRONG_NAME.search(details):
            name = self._server_name or "the address's host"
            return (
                f"its certificate does not name {name}: set server_name (TIERD_SERVER_NAME) to a "
                "name that it has"
            )
        if "CERTIFICATE_VERIFY_FAILED" in details:
            if not self._files.ca:
                return "no public CA vouches for its certificate: set ca_file (TIERD_CA_FILE)"
            return f"its certificate is out of date, or not signed by a CA in {self._files.ca}"
        if not (_HUNG_UP.search(details) or _ALERT.search(details)):
            return ""
        if "handshake" in details.lower() and not _ALERT.search(details):
            return "it hung up on the TLS handshake: check that the daemon has tls.cert_file"
        if self._files.cert:
            return (
                f"it probably refuses the client certificate in {self._files.cert}, which must be "
                "in date and signed by a CA in the daemon's tls.client_ca_file"
            )
        return (
            "it probably requires a client certificate: set cert_file and key_file "
            "(TIERD_CERT_FILE and TIERD_KEY_FILE)"
        )


def never_connected(details: str) -> bool:
    """Whether gRPC's error says that the call found no connection, and so was not sent."""
    return bool(_NOT_CONNECTED.search(details))


def likely_cause_without_tls(address: str, details: str) -> str:
    if never_connected(details) and _HUNG_UP.search(details):
        return (
            f"it hung up at once, as a daemon with TLS does: if it has TLS, use {SCHEME}{address}"
        )
    return ""
