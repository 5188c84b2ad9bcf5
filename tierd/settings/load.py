"""Reads settings: flags beat the environment, which beats the file."""

import difflib
import logging
import math
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tierd.core.errors import StartError
from tierd.settings.fields import is_blank, is_blank_node, parse_timeout
from tierd.settings.schema import LISTS, SETTINGS, Settings

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 256 << 10
_SECTIONS = {name.partition(".")[0] for name in SETTINGS if "." in name}
_CLIENT_VARIABLES = {
    *("TIERD_ADDRESS", "TIERD_POD", "TIERD_TENANT", "TIERD_TOKEN_FILE", "TIERD_TRANSPORT"),
    *("TIERD_CA_FILE", "TIERD_CERT_FILE", "TIERD_KEY_FILE", "TIERD_SERVER_NAME"),
}
# Kubernetes gives every pod variables for each Service. This matches them, written as NAME=VALUE.
_SERVICE_LINK = re.compile(r"\w+_(SERVICE_(HOST|PORT)|PORT_\d+_(TCP|UDP|SCTP)|PORT=\w+://)")
_NO_AUTHENTICATION = "there is no authentication: any caller can act as any tenant"


class _Given(NamedTuple):
    """A setting's text as the user wrote it, and the flag, variable or line that it came from."""

    text: str
    origin: str


def load(
    config: str | None,
    environment: Mapping[str, str],
    flags: Mapping[str, str],
    warn: Callable[[str], object] = lambda _: None,
) -> Settings:
    """`flags` maps setting names to the text that was typed. A blank value counts as left out.

    `warn` is called with a message for each value that is allowed but probably a mistake.
    """
    in_file, named = _given(config, environment, flags)
    given = {name: each for name, each in named if not is_blank(each.text)}
    values = {name: _parse(name, value) for name, value in given.items()}
    for name in [name for name, value in values.items() if value == 0]:
        zero = f"{name} is {given[name].text.strip()} ({given[name].origin})"
        if SETTINGS[name].parse is parse_timeout:
            warn(f"{zero}, which no call could meet, so the default applies")
            del values[name]
        elif SETTINGS[name].at_zero:
            warn(f"{zero}, so {SETTINGS[name].at_zero}; zero does not mean no limit")
    for switch, size in (("disk.path", "disk.size"), ("shared.url", "shared.size")):
        if switch in values and values[switch] is None:  # The tier is off, so ignore its size.
            values.pop(size, None)
    settings: Settings = _build(Settings, values)
    if config is not None and all(is_blank(each.text) for each in in_file.values()):
        so = "" if settings.tenants else f", so {_NO_AUTHENTICATION}"
        warn(f"the --config file {config!r} is empty of settings{so}")
    elif not settings.tenants and (tenants := dict(named).get("tenants")):
        warn(f"tenants is empty ({tenants.origin}), so {_NO_AUTHENTICATION}")
    if settings.tls.cert_file and not settings.grpc:
        warn(
            "tls.cert_file is set but grpc is not, so it protects nothing; TLS between peers is "
            "cluster.tls_cert_file"
        )
    elif (
        settings.tls.cert_file
        and settings.cluster.secret_file
        and not settings.cluster.tls_cert_file
    ):
        warn(
            "tls.cert_file protects only gRPC, so blocks cross between peers in clear text: set "
            "cluster.tls_cert_file on all nodes"
        )
    return settings


def load_some(
    config: str | None, environment: Mapping[str, str], flags: Mapping[str, str], *names: str
) -> list[Any]:
    """Reads only these settings, which have no section. A command needs no more to reach a daemon.

    So it still works while the file has a mistake elsewhere, and can then ask the daemon about it.
    """
    given = {
        name: it
        for name, it in _given(config, environment, flags, names)[1]
        if not is_blank(it.text)
    }
    return [
        _parse(name, given[name]) if name in given else getattr(Settings, name) for name in names
    ]


class Source:
    """Where a daemon's settings come from, so that it can read them again."""

    def __init__(self, config: str | None, flags: Mapping[str, str]) -> None:
        self._config, self._flags = config, flags
        self.version = self.current_version()  # It is taken before the first read.

    def current_version(self) -> tuple[int, ...] | None:
        """A value that changes with the file, also through a link. None if there is no file."""
        with suppress(OSError, ValueError):
            if self._config and stat.S_ISREG((found := os.stat(self._config)).st_mode):
                return found.st_size, found.st_ino, found.st_mtime_ns, found.st_ctime_ns
        return None

    def load(self, warn: Callable[[str], object]) -> Settings:
        settings = load(self._config, os.environ, self._flags, warn)
        # Only a daemon checks this, since a command such as `doctor` is also a client.
        is_clear = settings.grpc and not settings.tls.cert_file
        for name in ("CERT_FILE", "KEY_FILE"):
            if is_clear and not is_blank(os.environ.get(f"TIERD_{name}", "")):
                warn(
                    f"TIERD_{name} is for clients, so gRPC over TCP stays in clear text; the "
                    f"daemon's variable is TIERD_TLS_{name}"
                )
        return settings

    def reload(self, warn: Callable[[str], object]) -> Settings:
        """Like `load`, but refuses a file that has been emptied, as a failed write leaves it."""
        if self._config:
            if self.version is None:
                raise StartError(f"--config {self._config} is not a file that can be read again")
            if (now := self.current_version()) and now[0] == 0 < self.version[0]:
                raise StartError(f"the --config file {self._config} is empty")
        return self.load(warn)


def suggestion(word: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {near[0]}?" if near else ""


def _given(
    config: str | None,
    environment: Mapping[str, str],
    flags: Mapping[str, str],
    only: Collection[str] = (),
) -> tuple[dict[str, _Given], list[tuple[str, _Given]]]:
    """Returns what the file says, and what all three sources say, the strongest last."""
    if config is not None and is_blank(config):  # Going on would mean no authentication.
        raise StartError("--config is blank: name a file, or leave the flag out")
    in_file = _from_file(config, only) if config else {}
    in_flags = {name: _Given(text, SETTINGS[name].flag) for name, text in flags.items()}
    return in_file, [*in_file.items(), *_from_environment(environment).items(), *in_flags.items()]


def _parse(name: str, given: _Given) -> Any:
    text = given.text.strip()
    try:
        return SETTINGS[name].parse(text)
    except ValueError as error:
        shown = re.sub(r"//.*@", "//***@", text)  # A URL may hold a password.
        subject = name if name == "tenants" else f"{name} is {shown!r}"
        raise StartError(f"{subject} ({given.origin}): {error}") from None


def _build(section: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    arguments = {}
    for item in fields(section):
        if is_dataclass(item.default):
            arguments[item.name] = _build(type(item.default), values, f"{item.name}.")
        elif prefix + item.name in values:
            arguments[item.name] = values[prefix + item.name]
    return section(**arguments)


def _from_environment(environment: Mapping[str, str]) -> dict[str, _Given]:
    names = {setting.variable: setting.name for setting in SETTINGS.values()}
    given = {}
    for variable, text in environment.items():
        if variable in names:
            given[names[variable]] = _Given(text, variable)
        elif (
            variable.startswith("TIERD_")
            and variable not in _CLIENT_VARIABLES
            and not _SERVICE_LINK.match(f"{variable}={text}")
        ):
            log.warning("ignoring the unknown variable %s%s", variable, suggestion(variable, names))
    return given


def _from_file(path: str, only: Collection[str]) -> dict[str, _Given]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise StartError(f"cannot read the --config file {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise StartError(f"{path} is over the limit of 256Ki for a settings file")
    try:
        # Unlike loaded objects, YAML nodes keep line numbers, repeated keys and the text as typed.
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise StartError(f"{path}, line {line}: broken YAML: {cause}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise StartError(f"{path} is not YAML in UTF-8: {error}") from None
    if only and isinstance(root, yaml.MappingNode):
        root.value = [pair for pair in root.value if str(pair[0].value).strip().lower() in only]
    given: dict[str, _Given] = {}
    _collect(root, "", path, given)
    return given


def _collect(node: yaml.Node | None, prefix: str, path: str, given: dict[str, _Given]) -> None:
    if node is None or is_blank_node(node):
        return
    if not isinstance(node, yaml.MappingNode):
        inner = ", ".join(name for name in SETTINGS if name.startswith(prefix))
        what = (
            f"{prefix[:-1]} holds the settings {inner}" if prefix else "write `name: value` lines"
        )
        raise StartError(f"{path}, line {node.start_mark.line + 1}: {what}")
    for key, value in node.value:
        name = prefix + str(key.value).strip().lower()
        origin = f"{path}, line {key.start_mark.line + 1}"
        if name in _SECTIONS:
            _collect(value, f"{name}.", path, given)
        elif name not in SETTINGS:
            hint = suggestion(name, [*SETTINGS, *_SECTIONS])
            raise StartError(f"{origin}: unknown setting {name!r}{hint}")
        elif is_blank_node(value):
            given.setdefault(name, _Given("", origin))
        elif name in given and given[name].text:
            raise StartError(f"{origin}: {name} is set twice (also {given[name].origin})")
        elif name == "tenants" and isinstance(value, yaml.MappingNode):
            given[name] = _Given(yaml.serialize(value), origin)
        elif name in LISTS and isinstance(value, yaml.SequenceNode):
            value.flow_style = True
            given[name] = _Given(yaml.serialize(value, allow_unicode=True, width=math.inf), origin)
        elif not isinstance(value, yaml.ScalarNode):
            raise StartError(f"{origin}: {name} takes one value; quote it if it starts with [")
        else:
            given[name] = _Given(value.value, origin)
