#!/usr/bin/env bash
# Runs the tests against a real Kubernetes control plane, installed in the folder given. An EndpointSlice
# cannot name a loopback address, so the tests get a network namespace in which to add others. They also get a
# /var/run of their own, for a pod's credentials.
set -euo pipefail
CLUSTER=$(realpath -m "${1:?usage: run.sh FOLDER [PYTEST ARGUMENTS]}")
shift
for program in etcd helm kube-apiserver kube-controller-manager kubectl; do
  [ -x "$CLUSTER/bin/$program" ] && continue
  command -v micromamba >/dev/null || { echo "$CLUSTER/bin has no $program. Install micromamba, which fetches it." >&2; exit 1; }
  micromamba create --quiet --yes --prefix "$CLUSTER" --override-channels --channel conda-forge \
    kubernetes-server kubernetes-client etcd kubernetes-helm
done
isolated=(unshare --net --mount --map-root-user)
"${isolated[@]}" ip link set lo up || { echo "These tests need Linux, iproute2 and permission to make namespaces." >&2; exit 1; }
export PATH=$CLUSTER/bin:$PATH CLUSTER_TEST_ISOLATED=1
exec "${isolated[@]}" sh -c 'ip link set lo up && mount -t tmpfs tmpfs /var/run && exec "$@"' sh \
  python -m pytest -o addopts= -s -v tests/cluster "$@"
