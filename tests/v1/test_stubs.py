import subprocess
import sys

from tests.support.tools import ROOT
from tierd.v1 import block_store_pb2, rpcs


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


def test_typed_rpcs_are_those_of_the_proto():
    typed = [each for each in vars(rpcs).values() if isinstance(each, rpcs.Rpc)]
    assert {each.name: (each.request.DESCRIPTOR, each.response.DESCRIPTOR) for each in typed} == {
        method.name: (method.input_type, method.output_type)
        for method in block_store_pb2.DESCRIPTOR.services_by_name["BlockStore"].methods
    }
