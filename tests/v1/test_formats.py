"""What an earlier tierd stored, or was built against, still works. Never rewrite a sample."""

import json
import shutil

import pytest

from tests.support import api
from tests.support.daemon import tierd
from tests.support.data import chain, get, put
from tests.support.tools import SAMPLES
from tierd.replay.trace import read

SHORT, LONG = ([key[:16] for key in chain("a", 3)], [key * 2 for key in chain("b", 2)])


def test_shared_volume_of_format_1_serves_every_block_and_keeps_its_purges(volume):
    """Both tenants were purged once: one whole, and one in a namespace. Old files were put back."""
    shutil.copytree(SAMPLES / "shared-1", volume.path)
    daemon = volume.node()
    acme, other = daemon.client(tenant="acme"), daemon.client()
    assert get(acme.namespace("org/modèle", 100), SHORT) == 3
    assert get(acme.namespace("org/modèle", 4097), LONG[:1]) == 1
    assert get(other.namespace("m", 100), LONG) == 2
    assert daemon.metric("served_blocks_total", tier="shared") == 6
    for purged in (acme.namespace("purged", 100), other.namespace("purged", 100)):
        assert purged.lookup(SHORT).tiers == [None] * 3
    assert len(volume.files()) == 8 and not daemon.metric("corrupt_blocks_total")

    before = int((volume.path / "usage").read_text().split()[0])
    put(blocks := acme.namespace("new", 100), SHORT)
    assert blocks.demote(SHORT) == 3
    assert int((volume.path / "usage").read_text().split()[0]) > before


def test_recorded_trace_replays():
    trace = read(SAMPLES / "trace-1.jsonl")
    chains = [chain.tolist() for chain in trace.chains]
    assert chains == [[1, 2, 3], [1, 2, 4, 5], [6], [1, 2, 3, 7]]
    assert (trace.block_tokens, trace.input_lengths) == (16, [48, 64, 16, 64])
    result = tierd("replay", SAMPLES / "trace-1.jsonl", "--policy=lru", "--blocks=7", "--json")
    assert json.loads(result.stdout)["results"][0]["hits"] == 5


def test_api_keeps_all_that_it_ever_had():
    assert api.broken(api.files()) == []


def named(items, name):
    return next(each for each in items if each.name == name)


def keys_field(file):
    return named(named(file.message_type, "PutRequest").field, "keys")


@pytest.mark.parametrize(
    ("change", "breaks"),
    [
        (lambda f: f.message_type.remove(named(f.message_type, "ReportResponse")), True),
        (lambda f: named(f.message_type, "PutRequest").field.remove(keys_field(f)), True),
        (lambda f: setattr(keys_field(f), "name", "hashes"), True),
        (lambda f: setattr(keys_field(f), "number", 99), True),
        (lambda f: setattr(keys_field(f), "type", api.Field.TYPE_STRING), True),
        (lambda f: setattr(keys_field(f), "label", api.Field.LABEL_OPTIONAL), True),
        (lambda f: setattr(f.enum_type[0].value[1], "number", 99), True),
        (lambda f: named(f.message_type, "ReportRequest").enum_type[0].value.pop(1), True),
        (lambda f: f.service[0].method.pop(0), True),
        (lambda f: setattr(f.service[0].method[0], "server_streaming", True), True),
        (lambda f: setattr(f, "package", "tierd.v2"), True),
        (lambda f: f.message_type.add(name="New"), False),
        (lambda f: f.message_type[0].field.add(name="new", number=99), False),
        (lambda f: f.enum_type[0].value.add(name="TIER_TAPE", number=99), False),
        (lambda f: f.service[0].method.add(name="New"), False),
    ],
)
def test_check_of_the_api_fails_for_changes_and_passes_for_additions(change, breaks):
    change((files := api.files())[0])
    assert bool(api.broken(files)) == breaks
