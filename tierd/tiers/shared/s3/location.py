"""Makes an S3 client from an s3:// URL and the AWS environment.

Requests go through obstore, which does its HTTP outside the interpreter. botocore only finds
credentials and settings, so that every source in AWS's standard credential chain works.
"""

import os
import re
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import botocore.session
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tierd.core.errors import StartError
from tierd.tiers.shared.remote import REQUEST_SECONDS

_OPTIONS = ("endpoint_url", "region")
# obstore asks for keys 5 minutes before they expire, and botocore renews them 10 minutes before.
_KEY_LIFE = timedelta(minutes=6)
_RETRY: Any = {
    "max_retries": 5,
    "retry_timeout": timedelta(seconds=REQUEST_SECONDS / 2),
    "backoff": {"init_backoff": timedelta(seconds=0.05), "max_backoff": timedelta(seconds=1)},
}


class Location:
    """The bucket, prefix and options of an s3:// URL, and the client that connects to them."""

    def __init__(self, url: str) -> None:
        """Raises StartError for a bad URL. No message repeats it, in case it holds a secret key."""
        parts = urlsplit(url)
        self._store: S3Store | None = None
        self._bucket, self._prefix = parts.netloc, unquote(parts.path).strip("/")
        self._options = dict(parse_qsl(parts.query, keep_blank_values=True))
        odd_folders = self._prefix and {"", ".", ".."} & set(self._prefix.split("/"))
        if not re.fullmatch(r"[\w.-]+", self._bucket, re.ASCII) or parts.fragment or odd_folders:
            raise StartError(
                "shared.url must look like s3://BUCKET/PREFIX. Keys come from the environment, "
                "as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and a host from ?endpoint_url="
            )
        if not set(self._options) <= set(_OPTIONS) or not all(self._options.values()):
            raise StartError(
                f"shared.url: s3:// takes the options {' and '.join(_OPTIONS)}, each with a value"
            )

    def connect(self) -> S3Store:
        """Looks for credentials again, and returns the client. It blocks.

        Raises StartError for settings that can never work, and OSError for other failures.
        """
        session = botocore.session.get_session()
        try:
            profile, keys = session.get_scoped_config(), session.get_credentials()
            if keys:
                keys.get_frozen_credentials()
        except Exception as error:  # Each source of credentials raises its own types of error.
            raise OSError(f"cannot get AWS credentials: {error}") from None
        if not keys:
            raise OSError(
                "no AWS credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or give the pod a role"
            )
        self._keys = keys
        try:
            self._store = self._store or self._new_store(profile)
        except BaseError as error:
            cause = str(error).partition("\n")[0]
            raise StartError(f"shared.url or an AWS_ variable is unusable: {cause}") from None
        return self._store

    def _current_keys(self) -> Any:
        """Returns the credentials, stripped: those from a Secret often end in a newline."""
        now = self._keys.get_frozen_credentials()
        return {
            "access_key_id": now.access_key.strip(),
            "secret_access_key": now.secret_key.strip(),
            "token": (now.token or "").strip() or None,
            "expires_at": datetime.now(UTC) + _KEY_LIFE,
        }

    def _new_store(self, profile: dict[str, Any]) -> S3Store:
        region = self._setting("region", profile, "AWS_REGION", "AWS_DEFAULT_REGION")
        if not re.fullmatch(r"[\w-]*", region, re.ASCII):
            raise StartError("shared.url: the S3 region must be a name such as us-east-1")
        config: Any = {"region": region or "us-east-1"}
        where = self._setting("endpoint_url", profile, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        if where:
            config["endpoint"] = config["aws_endpoint_url_s3"] = _endpoint(where)
        return S3Store(
            self._bucket,
            prefix=self._prefix or None,
            config=config,
            client_options=_client_options(self._setting("ca_bundle", profile, "AWS_CA_BUNDLE")),
            retry_config=_RETRY,
            credential_provider=self._current_keys,
        )

    def _setting(self, name: str, profile: dict[str, Any], *variables: str) -> str:
        """Looks a setting up in the URL, then in the environment, then in the AWS profile."""
        found = (self._options.get(name), *map(os.environ.get, variables), profile.get(name))
        return str(next(filter(None, found), "")).strip()


def _endpoint(url: str) -> str:
    found = re.fullmatch(r"https?://(?:[\w.-]+|\[[\da-fA-F:]+\])(?::(\d+))?[\w/.-]*", url, re.ASCII)
    if not found or int(found[1] or 0) > 65535:
        raise StartError(
            "shared.url: the S3 endpoint must look like https://HOST:PORT, with no user or password"
        )
    return url.rstrip("/")


def _client_options(ca_file: str) -> Any:
    timeout = timedelta(seconds=REQUEST_SECONDS)
    options: dict[str, Any] = {"allow_http": True, "read_timeout": timeout}
    if ca_file:
        with open(ca_file, "rb") as file:
            options["root_certificate"] = file.read()
    return options
