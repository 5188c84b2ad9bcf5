"""The image, built and run by buildah."""

from tests.support.s3 import ENVIRONMENT, S3
from tierd.v1 import wire


def test_image_is_small_and_holds_no_torch_or_pip(image):
    print(f"the image takes {image.size / 1e6:.0f} MB")
    assert 100e6 < image.size < 300e6
    listing = "import importlib.metadata as m; print(*(d.name for d in m.distributions()))"
    packages = set(image.run("python", "-c", listing).split())
    assert {"tierd", "cuda-bindings", "libvalkey", "cryptography"} <= packages
    assert not {"torch", "pip"} & packages


def test_image_runs_as_a_user_with_the_cuda_bindings(image):
    assert image.run("id", "-u") == "10001"
    assert image.run(*image.config["Entrypoint"], "--version") == f"tierd {wire.VERSION}"
    image.run("python", "-c", "import cuda.bindings.driver")


def test_image_writes_to_s3_and_can_still_ask_for_a_role(image, tmp_path):
    script = """
import asyncio, sys, botocore.session
from tierd.tiers.shared.base import Object, load_backend
async def write():
    await (backend := load_backend(sys.argv[1], 1 << 30)).open()
    await backend.write([Object("a", [memoryview(b"abc")], 1)])
asyncio.run(write())
for service in ("sts", "sso", "sso-oidc"):
    botocore.session.get_session().create_client(service, "us-east-1", endpoint_url=sys.argv[2])
"""
    server, variables = S3(tmp_path), map("=".join, ENVIRONMENT.items())
    try:
        url = server.start().new_url()
        image.run("env", *variables, "python", "-c", script, url, server.endpoint)
        assert list(server.objects(url, "blocks/").values()) == [3]
    finally:
        server.kill()


def test_default_command_serves(image):
    command = " ".join(image.config["Entrypoint"] + image.config["Cmd"])
    script = f"""
        TINI_SUBREAPER=1 {command} --http off --ram-size 16Mi & trap 'kill $!; wait' EXIT
        for _ in $(seq 60); do tierd status --socket /run/tierd/tierd.sock && exit; sleep 0.5; done
        exit 1
    """
    assert "16Mi" in image.run("sh", "-c", script)
