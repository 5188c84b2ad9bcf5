"""Builds the Dockerfile with no registry, on a base that debootstrap makes.

`python -m tests.deploy.image FOLDER` builds it ahead of the tests.
"""

import ast
import json
import shutil
import sys
from pathlib import Path

from tests.support.tools import ROOT, run

# What Debian's own slim image leaves out.
_SLIM = ("usr/share/doc", "usr/share/info", "usr/share/locale", "usr/share/man")
_CACHES = ("var/cache/apt", "var/lib/apt/lists")


class Image:
    def __init__(self, folder):
        self._folder = folder
        if not (folder / "built").exists():
            self._build_base()
            self._build()
            (folder / "built").touch()
        self.config = json.loads(self.buildah("inspect", "--type=image", "tierd"))["OCIv1"][
            "config"
        ]
        self._container = self.buildah("from", "--pull-never", "tierd")
        self.root = Path(self.buildah("mount", self._container))

    @property
    def size(self):
        """Of all layers, uncompressed."""
        manifest = json.loads(self.buildah("inspect", "--type=image", "tierd"))["Manifest"]
        return sum(layer["size"] for layer in json.loads(manifest)["layers"])

    def buildah(self, *arguments):
        store = (f"--root={self._folder}/store", f"--runroot={self._folder}/run")
        return run("buildah", *store, "--storage-driver=vfs", *arguments).strip()

    def run(self, *command):
        return self.buildah("run", "--isolation=chroot", self._container, "--", *command)

    def _build_base(self):
        container = self.buildah("from", "scratch")
        root = Path(self.buildah("mount", container))
        # In a mount namespace, so that an interrupted run leaves nothing mounted.
        run("unshare", "--mount", "debootstrap", "--variant=minbase", "bookworm", root, _mirror())
        for folder in (*_SLIM, *_CACHES):
            shutil.rmtree(root / folder)
            (root / folder).mkdir()
        excluded = "".join(f"path-exclude /{folder}/*\n" for folder in _SLIM)
        (root / "etc/dpkg/dpkg.cfg.d/slim").write_text(excluded)
        for file in Path("/etc/apt/apt.conf.d").glob("*prox*"):
            shutil.copy(file, root / "etc/apt/apt.conf.d")
        self.buildah("commit", "--rm", "--quiet", container, "base")

    def _build(self):
        options = ["--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base"]
        if index := _pip("index-url"):
            options += [f"--build-arg=PIP_INDEX_URL={index}"]
        if cert := _pip("cert"):
            options += [f"--volume={cert}:/run/pip.crt:ro", "--build-arg=PIP_CERT=/run/pip.crt"]
        self.buildah("build", *options, "--tag=tierd", ROOT)


def _mirror():
    targets = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    assert targets, "apt knows no Debian mirror: run apt-get update"
    return targets[0]


def _pip(name):
    lines = run(sys.executable, "-m", "pip", "config", "list").splitlines()
    settings = dict(line.split("=", 1) for line in lines)
    return ast.literal_eval(settings.get(f":env:.{name}") or settings.get(f"global.{name}", "''"))


if __name__ == "__main__":
    Image(Path(sys.argv[1]).absolute())
