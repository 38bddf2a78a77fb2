"""A quantised MobileNet's .tflite file as a HAL graph."""

import numpy as np

from nnburst import hal


def as_graph(path):
    from ai_edge_litert import schema_py_generated as schema

    file, b = schema.ModelT.InitFromPackedBuf(path.read_bytes()), hal.ModelBuilder()
    [graph], names = file.subgraphs, {v: k for k, v in vars(schema.BuiltinOperator).items()}

    def quantisation(tensor):
        return {
            "scale": tensor.quantization.scale[0],
            "zero_point": int(tensor.quantization.zeroPoint[0]),
        }

    def operand(index):
        tensor = graph.tensors[index]
        if (content := file.buffers[tensor.buffer].data) is None:
            return values[index]
        if tensor.type == schema.TensorType.INT32:
            return content.view(np.int32)
        return b.constant(content.reshape(tensor.shape), **quantisation(tensor))

    first = graph.tensors[graph.inputs[0]]
    values = {
        graph.inputs[0]: b.input("image", first.shape.tolist(), "uint8", **quantisation(first))
    }
    renamed = {
        "strideW": "stride_w",
        "strideH": "stride_h",
        "filterWidth": "filter_w",
        "filterHeight": "filter_h",
        "fusedActivationFunction": "act",
    }
    for operator in graph.operators:
        code, options = (
            file.operatorCodes[operator.opcodeIndex],
            getattr(operator.builtinOptions, "__dict__", {}),
        )
        given = {ours: options[theirs] for theirs, ours in renamed.items() if theirs in options}
        if "padding" in options:
            given["scheme"] = options["padding"] + 1
        result = graph.tensors[operator.outputs[0]]
        out = hal.tensor(result.shape.tolist(), "uint8", **quantisation(result))
        add = getattr(b, names[max(code.builtinCode, code.deprecatedBuiltinCode)].lower())
        values[operator.outputs[0]] = add(*map(operand, operator.inputs), **given, out=out)
    return b.build({"scores": values[graph.outputs[0]]})
