import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


def tensor(name, array):
    return triton.InferInput(
        name, array.shape, np_to_triton_dtype(array.dtype)
    ).set_data_from_numpy(array)


def infer(client, model, x, **keywords):
    return client.infer(model, [tensor("x", x)], **keywords).as_numpy("y")
