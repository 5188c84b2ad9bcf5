import subprocess
import sys

from tests.support.tools import ROOT


def test_committed_stubs_match_the_proto(tmp_path):
    protos = [path.relative_to(ROOT) for path in ROOT.glob("proto/tierd/v1/*.proto")]
    outputs = [f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs, *protos],
        cwd=ROOT,
        check=True,
    )
    fresh = {path.name: path.read_text() for path in tmp_path.glob("tierd/v1/*")}
    committed = {path.name: path.read_text() for path in ROOT.glob("tierd/v1/*_pb2.py*")}
    assert fresh == committed, "run `make stubs`"
