#!/usr/bin/env bash
# A coordinator, a prefill node and a decode node, with `kvferry` and the C++ examples on PATH.
#
# Run as it is, it starts all three on this machine. On three machines, copy one token file to each
# and type the three numbered commands there, each with that machine's own address for 127.0.0.1.
set -euo pipefail

folder=$(mktemp -d)
trap 'jobs -p | xargs -r kill 2>/dev/null; rm -r "$folder"' EXIT
export KVFERRY_TOKEN_FILE=$folder/token
head -c 32 /dev/urandom | base64 >"$KVFERRY_TOKEN_FILE"

# 1. In a fleet the coordinator has a fixed port. Here it takes a free one, and prints it.
mkfifo "$folder/address"
kvferry coordinator --listen 127.0.0.1:0 >"$folder/address" &
read -r _ _ coordinator <"$folder/address"

# 2. The last argument is where this node listens, which also chooses the interface for its data.
prefill_node "$coordinator" request-1 127.0.0.1:0 &
prefill=$!

# 3. Either node may start first.
decode_node "$coordinator" request-1 127.0.0.1:0
wait $prefill
kvferry status --coordinator "$coordinator"
