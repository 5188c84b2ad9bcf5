#!/usr/bin/env bash
# Runs a command with no network but a loopback of its own. torch's store for several nodes, NIXL
# and Ray listen on every address, and no setting stops all of that.
exec unshare --user --map-root-user --net sh -c 'ip link set lo up && HF_HUB_OFFLINE=1 exec "$@"' sh "$@"
