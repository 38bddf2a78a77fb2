#!/usr/bin/env bash
# PYTHON [PYTEST ARGUMENTS]: runs the tests of the C code under ASan and UBSan, in a copy of the tree.
set -euo pipefail
python=$PWD/$1
shift
copy=$PWD/build/sanitized
export NNBURST_TEST_MODELS=${NNBURST_TEST_MODELS:-$PWD/../shared/models}
rm -rf "$copy"
mkdir -p "$copy"
tar --create --exclude='*.so' client proto server shared tests LICENSE pyproject.toml setup.py README.md |
    tar --extract --directory="$copy"
cd "$copy"

flags="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv -g -O1 -Wall -Wextra -Werror"
CFLAGS=$flags LDFLAGS=$flags "$python" -m pip install --quiet --no-deps --target site .
[ "$(find site -name '*.so' | wc -l)" = 3 ] || { echo "the C code did not compile cleanly"; exit 1; }
rm -r client proto server shared

# Workers and clients report to files, since nobody reads the stderr of a process that a test ends.
export ASAN_OPTIONS="detect_leaks=0:log_path=$copy/report:allocator_may_return_null=1:handle_segv=0"
export ASAN_OPTIONS="$ASAN_OPTIONS:handle_sigfpe=0:handle_sigbus=0:alloc_dealloc_mismatch=0:use_sigaltstack=0"
export UBSAN_OPTIONS="log_path=$copy/report:print_stacktrace=1"
preload="$(cc -print-file-name=libasan.so) $(cc -print-file-name=libstdc++.so)"
status=0
LD_PRELOAD=$preload PYTHONMALLOC=malloc PYTHONPATH=$copy/site "$python" -m pytest --numprocesses=2 \
    tests/unit/test_mailbox.py tests/integration/test_{native,native_batches,reshaped,share_repeats,trust}.py "$@" || status=$?
if compgen -G 'report.*' >/dev/null; then
    cat report.*
    exit 1
fi
exit $status
