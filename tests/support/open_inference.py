import json

import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


def strict_loads(text):
    """Parses JSON as browsers do, which know no bare NaN or Infinity."""

    def refuse(word):
        raise ValueError(f"a bare {word} is no JSON")

    return json.loads(text, parse_constant=refuse)


def tensor(name, array):
    return triton.InferInput(
        name, array.shape, np_to_triton_dtype(array.dtype)
    ).set_data_from_numpy(array)


def infer(client, model, x, **keywords):
    return client.infer(model, [tensor("x", x)], **keywords).as_numpy("y")
