import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import yaml

from tests.support.daemon import python

ROOT = Path(__file__).parents[2]


def test_installing_tierd_moved_none_of_the_engines_packages():
    before = set(Path(sys.prefix, "before-tierd.txt").read_text().splitlines())
    frozen = subprocess.check_output([sys.executable, "-m", "pip", "freeze"], text=True)
    assert any(line.startswith(("vllm==", "sglang==")) for line in before)
    assert not any(line.startswith("lmdb==") for line in before)
    assert before <= set(frozen.splitlines())


def test_what_the_pod_manifests_copy_is_enough_to_import_the_adapter(tmp_path):
    engine = "vllm" if find_spec("vllm") else "sglang"
    pod = yaml.safe_load((ROOT / f"examples/kubernetes/{engine}.yaml").read_text())
    *command, _ = pod["spec"]["initContainers"][0]["command"]
    subprocess.run([*command, tmp_path], check=True)
    script = f"""
        import sys
        sys.modules.update(dict.fromkeys(["grpc_health", "grpc_reflection", "lmdb", "xxhash"]))
        sys.path.insert(0, sys.argv[1])
        import tierd.v1.wire, tierd_client.{engine} as adapter
        print(tierd.v1.wire.__file__, adapter.__file__)
    """
    files = python(script, tmp_path).communicate()[0].split()[-2:]
    assert [Path(file).is_relative_to(tmp_path) for file in files] == [True, True]
