#!/usr/bin/env bash
# Writes the generated stubs and their types below the folder $2, with the environment $1.
set -euo pipefail
export PATH="$PWD/$1/bin:$PATH"
mkdir -p "$2/shared" "$2/server"
python -m grpc_tools.protoc -Innburst_shared/proto=proto nnburst_shared/proto/hal.proto \
    --python_out="$2/shared" --grpc_python_out="$2/shared" \
    --mypy_out=quiet:"$2/shared" --mypy_grpc_out=quiet:"$2/shared"
python -m grpc_tools.protoc -Iserver nnburst_server/onnx_outline/onnx_outline.proto \
    --python_out="$2/server" --mypy_out=quiet:"$2/server"
INFERENCE=nnburst_server/daemon/rpc/inference
python -m grpc_tools.protoc -I$INFERENCE=proto $INFERENCE/open_inference.proto \
    --python_out="$2/server" --mypy_out=quiet:"$2/server"
