import json
import os
from pathlib import Path

import pytest

from tests.support.daemon import python
from tierd_client import InvalidArgument
from tierd_client.engine_keys import engine_keys

# Routers in other languages test against these. Changing one orphans every stored block.
VECTORS = Path(__file__).with_name("engine_key_vectors.json")


@pytest.mark.parametrize("seed", ["0", "1", "random"])
def test_engine_keys_match_the_published_vectors_in_every_process(seed):
    script = """
        import json, sys
        from tierd_client.engine_keys import engine_keys
        for v in json.load(open(sys.argv[1])):
            keys = engine_keys(v["token_ids"], v["key_scheme"], v["cache_salt"], v["lora_id"])
            print(*(key.hex() for key in keys))
    """
    printed, _ = python(script, VECTORS, env={**os.environ, "PYTHONHASHSEED": seed}).communicate()
    expected = [vector["keys"] for vector in json.loads(VECTORS.read_text())]
    assert [line.split() for line in printed.splitlines()] == expected
    assert len(set(printed.split())) == len(printed.split())


def test_an_unknown_key_scheme_is_refused():
    with pytest.raises(InvalidArgument, match="upgrade tierd_client"):
        engine_keys([1, 2], "tierd-sha256-v2/16")
