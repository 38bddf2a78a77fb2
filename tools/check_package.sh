#!/usr/bin/env bash
# BIN PYTHON...: installs the package in each way that users do, outside the checkout, and uses it.
# A PYTHON is a command, or a version such as 3.14, which micromamba takes from conda-forge.
set -euo pipefail
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tools/build_wheel.sh "$1" "$work"
shift
cp -r examples tools/use_installed.py "$work"
cd "$work"

check() {  # Whether the extensions should be "built" or "missing", then what to install.
    venv/bin/pip uninstall --quiet --yes nnburst 2>/dev/null
    venv/bin/pip install --quiet --no-cache-dir "$2"
    venv/bin/python use_installed.py "$1"
    venv/bin/python examples/demo.py >demo.log 2>&1 || { cat demo.log; exit 1; }
    echo "$(venv/bin/python --version), ${2##*/}, extensions $1: works"
}

for python in "$@"; do
    if [[ $python =~ ^[0-9.]+$ ]]; then
        command -v micromamba >/dev/null ||
            { echo "install micromamba, or name an interpreter: PYTHONS=python3"; exit 1; }
        micromamba create --quiet --yes --prefix "$work/$python" --channel conda-forge "python=$python"
        python=$work/$python/bin/python
    fi
    "$python" -m venv --clear venv
    CC=false check built ./*.whl
    for source in ./*.tar.gz "git+file://$checkout"; do
        check built "$source"
        CC=false check missing "$source"
    done
done
