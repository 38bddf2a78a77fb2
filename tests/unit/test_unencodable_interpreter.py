import pytest

from nnburst_shared.contract.errors import InvalidArgumentError
from nnburst_shared.objects.environments import find_interpreter


@pytest.mark.parametrize("python", ["~\ud800", "~\udcff", "\ud800"])
def test_a_path_with_surrogates_is_refused_cleanly(python, tmp_path):
    with pytest.raises(InvalidArgumentError):
        find_interpreter(python, str(tmp_path))
