#!/usr/bin/env bash
# BIN FOLDER: builds the sdist and one abi3 manylinux wheel into FOLDER. BIN has the tools.
set -euo pipefail
PATH=$(realpath "$1"):$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python -m build --outdir "$work" . >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }

# The extensions are optional, so the build passes even if they do not compile.
[ "$(python -m zipfile --list "$work"/*.whl | grep -c '\.abi3\.so')" = 3 ] ||
    { cat "$work/log"; echo "the C extensions did not compile"; exit 1; }
abi3audit --strict "$work"/*.whl
auditwheel repair --plat "manylinux_2_17_$(uname -m)" --wheel-dir "$work/checked" "$work"/*.whl \
    >"$work/log" 2>&1 || { cat "$work/log"; exit 1; }
mkdir -p "$2"
cp --verbose "$work"/checked/*.whl "$work"/*.tar.gz "$2"
