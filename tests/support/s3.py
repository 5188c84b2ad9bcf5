"""A real S3 server, SeaweedFS, on loopback and with no telemetry."""

import json
import os
import secrets
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.daemon import eventually, free_port
from tests.support.tools import program

KEY_ID, SECRET = "tierd-test-key", "s3cr3t/of+the@test"
# Nothing may come from this machine's own files, or from a metadata address.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY_ID,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1,::1",
}
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


class S3:
    def __init__(self, folder):
        self.folder, self._ports = folder, {name: free_port() for name in _PORTS}
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "users.json").write_text(json.dumps({"identities": [user]}))
        self.client = botocore.session.get_session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY_ID,
            aws_secret_access_key=SECRET,
            config=Config(proxies={}, retries={"total_max_attempts": 1}, read_timeout=20),
        )
        self.bucket = "blocks"

    def start(self):
        flags = {
            **self._ports,
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "filer.localSocket": self.folder / "filer.sock",
            "s3": "true",
            "s3.config": self.folder / "users.json",
            "s3.iam": "false",
            "s3.port.iceberg": 0,
            "s3.localSocket": self.folder / "s3.sock",
        }
        command = [program("weed"), "-logtostderr", "server"]
        command += [f"-{name}={value}" for name, value in flags.items()]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self.folder, env={"HOME": str(self.folder)}
            )
        eventually(self._stores, 90)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
        for port in self._ports.values():  # no flag moves these
            for socket in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket.unlink()

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def new_url(self, endpoint=None):
        return f"s3://{self.bucket}/{secrets.token_hex(4)}?endpoint_url={endpoint or self.endpoint}"

    def objects(self, url, folder=""):
        """Their sizes, by key."""
        prefix = url.partition("?")[0].removeprefix(f"s3://{self.bucket}/") + "/" + folder
        lister = self.client.get_paginator("list_objects_v2")
        pages = lister.paginate(Bucket=self.bucket, Prefix=prefix)
        return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}

    def read(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def write(self, key, data):
        return self.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def _stores(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-4000:]
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=self.bucket)
            # The first write can pass while the next waits out the master's 15 s of warming up.
            return self.write("ready", b"1") and self.write("ready", b"2")
        except (BotoCoreError, ClientError):
            return False
