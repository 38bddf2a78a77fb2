#!/usr/bin/env bash
# Installs the package in each way that users do, outside the checkout, and runs the demo from it.
# $1 is a Python that has `build`. The other arguments are the Pythons to install on.
set -euo pipefail
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$1" -m build --outdir "$work" . >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
shift
cp -r examples "$work"
cd "$work"

check() {  # What `status` should say of polling, then what to install.
    venv/bin/pip uninstall --quiet --yes nnburst 2>/dev/null
    venv/bin/pip cache remove 'nnburst*' >/dev/null 2>&1 || true
    venv/bin/pip install --quiet "$2"
    venv/bin/python examples/demo.py >demo.log
    grep -q "polling $1" demo.log || { cat demo.log; exit 1; }
    for file in nnburst/py.typed nnburst/proto/hal.proto nnburst/proto/open_inference.proto \
        nnburst_server/backends/opencl/kernels/common.cl; do
        ls venv/lib/*/site-packages/$file >/dev/null
    done
    echo "$(venv/bin/python --version), ${2##*/}: the demo runs, with polling $1"
}

for python in "$@"; do
    "$python" -m venv --clear venv
    check on ./*.whl
    check on ./*.tar.gz
    CC=false check off ./*.tar.gz
    check on "git+file://$checkout"
done
