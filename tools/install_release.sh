#!/usr/bin/env bash
# Installs the commit $1 in the environment $2, which borrows all other packages from .venv.
set -euo pipefail
rm -rf "$2"
.venv/bin/python -m venv "$2"
mkdir "$2/source"
git archive "$1" | tar -x -C "$2/source"
"$2/bin/pip" install --quiet --no-deps "./$2/source"
packages='import sysconfig; print(sysconfig.get_path("purelib"))'
.venv/bin/python -c "$packages" >"$("$2/bin/python" -c "$packages")/borrowed.pth"
# The release's tests then start today's driver.
sed -i "s|^NNBURST = \[sys.executable|NNBURST = [\"$PWD/.venv/bin/python\"|" \
    "$2/source/tests/support/drivers.py"
grep -q "$PWD/.venv/bin/python" "$2/source/tests/support/drivers.py"
# Its embedding service was written for a version that the libraries of today's tests do not take.
"$2/bin/pip" install --quiet --no-deps --target "$2/libraries" 'tokenizers>=1'
