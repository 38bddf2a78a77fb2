#!/usr/bin/env bash
# BIN PYTHON...: installs the package in each way that users do, outside the checkout, and uses it.
# A PYTHON is a command, or a version such as 3.14, which micromamba takes from conda-forge.
# The README's examples run under BIN's Python, since they borrow PyTorch and the like from there.
set -euo pipefail
checkout=$PWD
lender=$(realpath "$1")/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tools/build_wheel.sh "$1" "$work"
shift
cp -r examples tools/use_installed.py "$work"
sed -n '/^```python$/,/^```$/{/^```/!p}' README.md >"$work/readme.py"
cd "$work"

check() {  # Whether the extensions should be "built" or "missing", then what to install.
    venv/bin/pip uninstall --quiet --yes nnburst 2>/dev/null
    venv/bin/pip install --quiet --no-cache-dir "$2"
    venv/bin/python use_installed.py "$1"
    venv/bin/python examples/demo.py >demo.log 2>&1 || { cat demo.log; exit 1; }
    echo "$(venv/bin/python --version), ${2##*/}, extensions $1: works"
}

check_readme() (  # What to install. Each `print` must print what its comment says.
    "$lender" -m venv --clear --without-pip readme
    "$lender" -m pip --python readme/bin/python install --quiet --no-cache-dir --no-deps "$1"
    # Python reads no .pth files in a folder that is added this way, so the checkout stays out.
    "$lender" -c 'import sys; print(*sys.path, sep="\n")' | grep 'site-packages$' \
        >"$(echo readme/lib/*/site-packages)/borrowed.pth"
    readme/bin/python -c 'import sys, nnburst; assert nnburst.__file__.startswith(sys.prefix)'
    export XDG_RUNTIME_DIR=$work
    unset NNBURST_ADDRESS NNBURST_INLINE
    trap 'readme/bin/nnburst stop' EXIT
    readme/bin/python readme.py >printed
    grep 'print(' readme.py | sed 's/.*  # //' | diff - printed
    echo "${1##*/}: the README's examples work"
)

if "$lender" -m pip show --quiet sentence-transformers; then
    check_readme ./*.whl
    check_readme "git+file://$checkout"
else
    echo "the README's examples need the extra test-libraries"
    [[ -z ${CI:-} ]] || exit 1
fi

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
