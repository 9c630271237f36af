#!/usr/bin/env bash
# Installs the gateways that kvgate is compared with, each in an environment of its own under the folder given.
set -euo pipefail
mkdir -p "$1" && cd "$1"
for peer in sglang-router==0.3.2 vllm-router==0.1.17 smg==1.13.0; do
  name=${peer%==*}
  [ -d "$name" ] || "${UV:-uv}" venv -q --no-project "$name"
  "${UV:-uv}" pip install -q --no-config -p "$name" "$peer"
done
