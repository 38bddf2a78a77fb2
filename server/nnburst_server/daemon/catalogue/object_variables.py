"""Which environment variables belong to an object's identity."""

import re
from collections.abc import Collection, Mapping

from nnburst_shared.objects.reads import Reads
from nnburst_shared.system.paths import is_installed

# No hook sees native code read these, so they always count.
_NATIVE = re.compile(
    "(CUDA|CUBLAS|CUDNN|NCCL|NVIDIA|HIP|HSA|ROCR|OCL|POCL|OMP|GOMP|MKL|OPENBLAS|BLIS|DNNL|ONEDNN"
    "|NPY|ATEN|PYTORCH|TORCH|TF|XLA|ORT|GGML|LLAMA|CT2|RAYON|LD)_.*"
    "|TZ|PYTHON(HASHSEED|OPTIMIZE|UTF8)"
)
# They tell of a caller's terminal or job, or importing a library sets them. So they count only
# if the user's own code asks for them by name.
_INCIDENTAL = re.compile(
    "_|PATH|PWD|OLDPWD|SHLVL|USER(NAME)?|L(OG)?NAME|TERM.*|COLORTERM|COLUMNS|LINES|STY|WINDOWID"
    "|(SSH|TMUX|XDG_SESSION|VSCODE|JPY|PYTEST).*|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID"
    "|CUDA_MODULE_LOADING|TF_CPP_MIN_LOG_LEVEL"
)


def differing_variable(
    ours: Mapping[str, str], theirs: Mapping[str, str], reads: Reads, also: Collection[str]
) -> str:
    """The name of one that would make another object, or "". Those in `also` always count."""
    for name in sorted({name for name, _ in ours.items() ^ theirs.items()}):
        read = reads.variables.get(name)
        is_seen = read or reads.has_listed_variables or _NATIVE.fullmatch(name) or name in also
        counts = (read and read.is_by_own_code) or (is_seen and not _INCIDENTAL.fullmatch(name))
        if counts and _value(ours, name, reads) != _value(theirs, name, reads):
            return name
    return ""


def _value(variables: Mapping[str, str], name: str, reads: Reads) -> object:
    if name == "LD_LIBRARY_PATH":  # Importing OpenCV adds a folder of its own.
        return [
            part for part in variables.get(name, "").split(":") if part and not is_installed(part)
        ]
    return variables.get(name, reads.defaults.get(name))
