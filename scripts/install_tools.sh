#!/usr/bin/env bash
# Installs the programs that test-deploy, test-fleet, test-install and test-llama run. Needs Debian,
# root and micromamba. Servers go into .tools/, so that no package starts one as a system service.
set -euo pipefail
tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"
conda=(kubernetes-server=1.34 kubernetes-helm=4 etcd grpcurl valkey-server seaweedfs
  'llama.cpp=9222=cpu*')
debian=(buildah debootstrap iproute2 openssl util-linux)

missing() {
  for program in "$@"; do
    [ -x "$tools/bin/$program" ] || return 0
  done
  return 1
}

if missing kube-apiserver kube-controller-manager helm etcd grpcurl valkey-server weed llama-server; then
  action=$([ -d "$tools/conda-meta" ] && echo install || echo create)
  micromamba "$action" --yes --quiet --prefix "$tools" --override-channels -c conda-forge "${conda[@]}"
fi

if missing prometheus promtool || ! dpkg --status "${debian[@]}" >/dev/null 2>&1; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${debian[@]}" >/dev/null
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  chown _apt "$work"
  (cd "$work" && apt-get download -qq prometheus)
  dpkg --extract "$work"/prometheus_*.deb "$tools/debian"
  ln -sf ../debian/usr/bin/prometheus ../debian/usr/bin/promtool "$tools/bin/"
fi
