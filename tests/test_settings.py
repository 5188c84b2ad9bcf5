import pytest

from tests.support.daemon import tierd
from tierd.errors import StartError
from tierd.settings.load import load
from tierd.units import Address

CLEAN = "http: off\nram:\n  size: 64Mi\n  policy: lru\ndisk: {path: /data, size: 500GB}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, environment=(), flags=(), encoding="utf-8"):
        (tmp_path / "tierd.yaml").write_bytes(text.encode(encoding))
        return load(str(tmp_path / "tierd.yaml"), dict(environment), dict(flags))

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
