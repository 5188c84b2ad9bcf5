import json

import pytest

from tests.support.daemon import tierd
from tierd.core.errors import StartError
from tierd.core.units import Address
from tierd.settings.load import load
from tierd.settings.schema import SETTINGS, Settings
from tierd_client import InvalidArgument
from tierd_client.adapter.options import EngineSettings

CLEAN = "http: off\nram:\n  size: 64Mi\n  policy: lru\ndisk: {path: /data, size: 500GB}\n"


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def read(tmp_path, warnings):
    def read(text, environment=(), flags=(), encoding="utf-8"):
        (tmp_path / "tierd.yaml").write_bytes(text.encode(encoding))
        return load(str(tmp_path / "tierd.yaml"), dict(environment), dict(flags), warnings.append)

    return read


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN, "utf-16"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN.replace("64Mi", "64 MiB"), "utf-8"),
        (CLEAN.replace("64Mi", "64\N{NO-BREAK SPACE}mib"), "utf-8"),
        (CLEAN.replace("ram", "RAM").replace("lru", "LRU").replace("off", '"False"'), "utf-8"),
        (f"--- # mine\n\n{CLEAN}index:\n", "utf-8"),
    ],
)
def test_file_as_people_save_it_reads_like_a_clean_one(read, text, encoding):
    settings = read(text, encoding=encoding)
    assert settings == read(CLEAN)
    assert (settings.ram.size, settings.disk.size, settings.http) == (64 << 20, 500 * 10**9, None)


def test_flags_beat_the_environment_which_beats_the_file(read):
    environment = {"TIERD_RAM_SIZE": "2Gi"}
    assert read(CLEAN, environment).ram.size == 2 << 30
    assert read(CLEAN, environment, {"ram.size": "3Gi"}).ram.size == 3 << 30
    assert read(CLEAN, {"TIERD_DISK_PATH": "off"}).disk.path is None


@pytest.mark.parametrize(
    ("text", "variable", "paths"),
    [
        ("disk:\n  path:\n  - /a, b\n  - '/é: #'\n  size: 1Gi", "", ["/a, b", "/é: #"]),
        ("disk: {path: [/a], size: 1Gi}", "", ["/a"]),
        ("disk:\n  path:\n  - /a/\n  -\n  - null\n  - ~\n  - ''\n  size: 1Gi", "", ["/a"]),
        (CLEAN, "/a,b:/c", ["/a,b:/c"]),
        (CLEAN, '[/a:1, "/b,c"]', ["/a:1", "/b,c"]),
    ],
)
def test_disk_path_is_one_folder_or_a_list(read, text, variable, paths):
    assert list(map(str, read(text, {"TIERD_DISK_PATH": variable}).disk.path)) == paths


def test_ipv6_address_is_read_as_one(read):
    assert read('grpc: "[::1]:9471"').grpc == Address("::1", 9471)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ram:\n  sise: 1Gi", r"line 2: unknown setting 'ram.sise'; did you mean ram.size\?"),
        ("ram: {size: 64}", "ram.size is '64' .*a number and a unit"),
        ("ram: {size: -1Gi}", "ram.size is '-1Gi'"),
        ("ram: {size: 1Ki}", "from 1Mi"),
        ("ram: {size: 'false'}", "ram.size is 'false'"),
        ("ram: {policy: fifo}", "ram.policy is 'fifo' .*lru"),
        ("ram: 64Gi", "ram holds the settings ram.size"),
        ("ram: {size: 1Gi, size: 2Gi}", "set twice"),
        ("disk: {path: /data}", "disk.size is not"),
        ("disk: {size: 1Gi}", "disk.path is not"),
        ("disk: {path: [/a, /b, /a/], size: 1Gi}", "lists /a twice"),
        ("disk: {path: [/a, [/b]], size: 1Gi}", "one folder, or a list"),
        ("disk: {path: [], size: 1Gi}", "from 1 to 64 folders"),
        ("disk: {path: [/a, /b], size: 4Mi}", "4Mi for each"),
        ("disk: {timeout: 50ms}", "at least 100ms"),
        ("ram: {sise: }", "did you mean ram.size"),
        ("tenants: {acme: {token_file: null}}", "tenants.acme.token_file is missing"),
        ("tenants: {acme: }", "tenants.acme.token_file is missing"),
        ("http: 9470", "HOST:PORT"),
        ("http: ::1:9470", r"\[::1\]:9470"),
        ("http: off\nram: {size: 1Gi\n", "line 3: broken YAML"),
        ("ram:\n\tsize: 1Gi", "line 2: broken YAML"),
        ("- ram", "name: value"),
    ],
)
def test_mistake_is_refused_by_name(read, text, cause):
    with pytest.raises(StartError, match=cause):
        read(text)


def test_unknown_variable_is_only_a_warning(read, caplog):
    assert read("", {"TIERD_RAM_SISE": "2Gi", "TIERD_POD": "a"}).ram.size == 1 << 30
    (warning,) = caplog.messages
    assert warning.endswith("TIERD_RAM_SISE; did you mean TIERD_RAM_SIZE?")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "--config", "missing.yaml"], "missing.yaml: No such file"),
        (["serve", "--ram-size", "64"], "ram.size is '64' (--ram-size)"),
        (["serve", "--ram-sise=1Gi"], "did you mean --ram-size?"),
        (["--json", "status"], "the command comes first"),
    ],
)
def test_command_exits_with_the_cause_on_stderr(arguments, cause):
    result = tierd(*arguments)
    assert result.returncode and not result.stdout
    assert cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("blank", ["", " ", "null", "NULL"])
def test_blank_or_null_counts_as_left_out_in_the_file_a_variable_and_a_flag(read, blank):
    variables = {each.variable: blank for each in SETTINGS.values()}
    assert read(CLEAN, variables, dict.fromkeys(SETTINGS, blank)) == read(CLEAN)
    for value in (blank, f'"{blank}"', "~"):
        assert read("".join(f"{name}: {value}\n" for name in SETTINGS)) == Settings()
        assert read(f"{CLEAN}shared: {value}\nram.size: {value}") == read(CLEAN)
        tenants = "tenants:\n  acme:\n    token_file: /t\n"
        assert read(f"{tenants}    ram_quota: {value}") == read(tenants)


def test_trailing_slash_changes_no_path_or_address(read, tmp_path):
    text = """
        socket: unix:///run/a.sock$
        http: 127.0.0.1:9470$
        admin_token_file: /t/admin$
        tenants: {acme: {token_file: /t/acme$}}
        disk: {path: [/a$, /b$], size: 1Gi}
        record: {path: /trace$}
        cluster: {listen: "[::1]:9472$", secret_file: /s$, tls_cert_file: /c$}
    """
    assert read(text.replace("$", "/")) == (clean := read(text.replace("$", "")))
    assert load(f"{tmp_path}/tierd.yaml/", {}, {}) == clean


@pytest.mark.parametrize("name", [*(name for name in SETTINGS if "timeout" in name), "ram.hold"])
def test_timeout_of_zero_is_a_warning_that_says_what_follows(read, warnings, name):
    settings = read(CLEAN, flags={name: "0ms"})
    (warning,) = warnings
    assert warning.startswith(f"{name} is 0ms ({SETTINGS[name].flag}), ")
    keeps_zero = name in ("flush_timeout", "ram.hold", "shared.lookup_timeout")
    assert (settings == read(CLEAN)) == ("the default applies" in warning) != keeps_zero


@pytest.mark.parametrize(
    "text",
    [
        *("", "\ufeff\r\n", "# tenants: {}\n", "---\n", "{}", "null", "ram:\n  size:\n"),
        *(f"{CLEAN}tenants: {empty}" for empty in ("", "{}", "''")),
    ],
)
def test_empty_file_or_tenants_is_a_warning_that_there_is_no_authentication(read, warnings, text):
    assert read(text).tenants == ()
    (warning,) = warnings
    assert "tierd.yaml" in warning and "no authentication" in warning
    read(text, {"TIERD_TENANTS": "{acme: {token_file: /t}}"})
    assert "no authentication" not in str(warnings[1:])


def test_clean_settings_and_service_links_bring_no_warning(read, warnings, caplog):
    links = {
        "TIERD_SERVICE_HOST": "127.0.0.1",
        "TIERD_SERVICE_PORT_GRPC": "9471",
        "TIERD_PORT": "tcp://127.0.0.1:9471",
        "TIERD_INDEX_PORT": "tcp://127.0.0.1:6379",
        "TIERD_INDEX_PORT_6379_TCP_PROTO": "tcp",
    }
    assert read(CLEAN, links, {"ram.pin_percent": "0"}).ram.pin_percent == 0
    assert not warnings and not caplog.messages
    read(CLEAN, {"TIERD_HTTP_PORT": "9470"})  # which a person wrote
    assert "TIERD_HTTP_PORT" in caplog.text


def test_daemon_starts_in_spite_of_warnings_and_doctor_repeats_them(start_daemon, tmp_path):
    (config := tmp_path / "tierd.yaml").write_text("# nothing yet\n")
    daemon = start_daemon(config=config, env={"TIERD_FLUSH_TIMEOUT": "0ms"}, disk_path="")
    doctor = tierd(
        "doctor", "--json", "--config", config, "--address", daemon.address, env=daemon.env
    )
    findings = json.loads(doctor.stdout)["findings"]
    found = [each["found"] for each in findings if each["check"] == "settings"]
    assert doctor.returncode == 0 and all(f"WARNING {each}" in daemon.log for each in found)
    assert "flush_timeout is 0ms" in found[0] and "no authentication" in found[1]


def test_engine_option_may_be_blank_or_null_but_no_timeout_may_be_zero():
    blanks = {"address": None, "timeout": None, "chunk_bytes": ""}
    assert EngineSettings.parse(blanks, "the config") == EngineSettings()
    for name in ("timeout", "lookup_timeout"):
        with pytest.raises(InvalidArgument, match=f"{name} in the config is 0; it must be above"):
            EngineSettings.parse({name: 0}, "the config")


def test_blank_name_of_the_file_is_refused():
    with pytest.raises(StartError, match="--config is blank"):
        load("", {}, {})
