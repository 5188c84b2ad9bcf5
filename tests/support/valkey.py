"""Real Valkey servers on loopback."""

import signal
import subprocess
from contextlib import contextmanager
from urllib.parse import quote

import valkey

from tests.support.daemon import eventually, free_port
from tests.support.tools import program, run


def make_certificate(folder, name="node"):
    """A self-signed certificate for 127.0.0.1, and its key."""
    cert, key = folder / f"{name}.crt", folder / f"{name}.key"
    run(
        *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
        *("-nodes", "-days", 2, "-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"),
        *("-keyout", key, "-out", cert),
    )
    return cert, key


class Valkey:
    def __init__(
        self, folder, password=None, tls=False, options=(), host="127.0.0.1", sentinel=False
    ):
        folder.mkdir(exist_ok=True)
        self.folder, self.port = folder, free_port()
        self._options = ["--bind", host, "--save", "", "--dir", folder, *options]
        if sentinel:
            (folder / "sentinel.conf").touch()
            self._options[:0] = [folder / "sentinel.conf", "--sentinel"]
        if password:
            self._options += ["--requirepass", password]
        login = f":{quote(password, safe='')}@" if password else ""
        where = f"{login}{f'[{host}]' if ':' in host else host}:{self.port}"
        if tls:
            cert, key = make_certificate(folder)
            self._options += ["--port", 0, "--tls-port", self.port, "--tls-auth-clients", "no"]
            self._options += ["--tls-cert-file", cert, "--tls-key-file", key]
            self.url = f"valkeys://{where}?ssl_ca_certs={cert}"
        else:
            self._options += ["--port", self.port]
            self.url = f"valkey://{where}"
        self.client = valkey.Valkey.from_url(self.url)
        self.start()

    def start(self):
        with (self.folder / "log").open("a") as log:
            command = [program("valkey-server"), *map(str, self._options)]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        eventually(self._answers)

    def kill(self):
        self.client.close()
        self.process.kill()
        self.process.wait()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.client.ping()
        except valkey.ConnectionError:
            return False


def join_cluster(start_valkey, count=3, **settings):
    """Starts primaries that share the slots evenly."""
    servers, buses = [], [free_port() for _ in range(count)]
    for number, bus in enumerate(buses):
        options = ["--cluster-enabled", "yes", "--cluster-port", bus]
        servers.append(server := start_valkey(options=options, **settings))
        slots = 16384 * number // count, 16384 * (number + 1) // count - 1
        server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        server.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", number + 1)
    for server in servers[1:]:
        server.client.execute_command("CLUSTER", "MEET", "127.0.0.1", servers[0].port, buses[0])
    for server in servers:
        eventually(lambda: b"state:ok" in server.client.execute_command("CLUSTER", "INFO"), 30)  # noqa: B023
    return servers
