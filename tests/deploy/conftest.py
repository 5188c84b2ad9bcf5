import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.deploy.cluster import Cluster
from tests.deploy.image import Image
from tests.deploy.node import Node
from tests.deploy.values import example


@contextmanager
def _folder():
    """Not tmp_path, which is kept afterwards and may be in RAM."""
    folder = Path(tempfile.mkdtemp(prefix="tierd-", dir="/var/tmp"))
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def image():
    """KEEP_IMAGE names a folder in which one build, such as `make image`, serves later runs."""
    assert os.geteuid() == 0, "the deployment tests need root, for mounts and other users"
    with _folder() as folder:
        yield Image(Path(os.environ.get("KEEP_IMAGE", folder)))


@pytest.fixture(scope="session")
def cluster():
    with _folder() as folder, Cluster(folder) as cluster:
        cluster.start().add_namespace("default")
        cluster.add_namespace(**example("baseline.yaml")["Namespace"]["metadata"])
        yield cluster


@pytest.fixture
def node(image, cluster):
    with _folder() as folder, Node(folder, image, cluster) as node:
        yield node


@pytest.fixture
def namespace(cluster):
    name = f"test-{os.urandom(4).hex()}"
    cluster.add_namespace(name)
    return name


@pytest.fixture
def install(cluster, namespace):
    """Installs or upgrades the chart, and returns the node's new pod."""
    pods = [None]

    def install(values):
        verb = "upgrade" if pods[-1] else "install"
        cluster.helm(verb, "tierd", f"--namespace={namespace}", values=values)
        pods.append(cluster.daemon_pod(namespace, other_than=pods[-1]))
        return pods[-1]

    return install
