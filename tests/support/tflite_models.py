""".tflite models, built for the occasion."""


def table(kind, **fields):
    from ai_edge_litert import schema_py_generated as schema

    made = getattr(schema, f"{kind}T")()
    vars(made).update(fields)
    return made


def packed(model):
    import flatbuffers

    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def chain(tensors, operators, inputs, outputs, has_signature=False):
    """A tensor is a constant array, or its fields. An operator is (name, inputs, outputs)."""
    import numpy as np
    from ai_edge_litert import schema_py_generated as schema

    model = table("Model", version=3, buffers=[table("Buffer")], operatorCodes=[])
    graph = table("SubGraph", tensors=[], operators=[], inputs=inputs, outputs=outputs)
    for index, given in enumerate(tensors):
        fields = {"dtype": "float32", **given} if isinstance(given, dict) else {}
        if not fields:
            fields = {"dtype": given.dtype.name, "shape": given.shape, "buffer": len(model.buffers)}
            model.buffers.append(table("Buffer", data=np.frombuffer(given.tobytes(), np.uint8)))
        kind = getattr(schema.TensorType, fields.pop("dtype").upper())
        graph.tensors.append(table("Tensor", **{"name": f"t{index}", "type": kind, **fields}))
    for index, (name, reads, writes) in enumerate(operators):
        code = getattr(schema.BuiltinOperator, name)
        short = min(code, 127)
        model.operatorCodes.append(
            table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=short)
        )
        graph.operators.append(table("Operator", opcodeIndex=index, inputs=reads, outputs=writes))
    model.subgraphs = [graph]
    if has_signature:
        ends = {
            side: [table("TensorMap", name=graph.tensors[n].name, tensorIndex=n) for n in indexes]
            for side, indexes in (("inputs", inputs), ("outputs", outputs))
        }
        model.signatureDefs = [table("SignatureDef", signatureKey="serving_default", **ends)]
    return packed(model)


def three_outputs():
    """Its tensors have a converter's names, and the graph and the signature differ in order."""
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    codes = BuiltinOperator.NEG, BuiltinOperator.ABS, BuiltinOperator.SQUARE
    names = "serving_default_x:0", *(f"StatefulPartitionedCall:{n}" for n in (1, 2, 0))
    graph = table(
        "SubGraph",
        tensors=[table("Tensor", name=name, shape=[1]) for name in names],
        operators=[table("Operator", opcodeIndex=n, inputs=[0], outputs=[n + 1]) for n in range(3)],
        inputs=[0],
        outputs=[2, 3, 1],
    )
    outputs = {"squared": 3, "negated": 1, "size": 2}
    signature = table(
        "SignatureDef",
        signatureKey="serving_default",
        inputs=[table("TensorMap", name="x", tensorIndex=0)],
        outputs=[table("TensorMap", name=name, tensorIndex=n) for name, n in outputs.items()],
    )
    model = table("Model", version=3, buffers=[table("Buffer")])
    model.operatorCodes = [
        table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code) for code in codes
    ]
    model.subgraphs, model.signatureDefs = [graph], [signature]
    return packed(model)


def two_signatures():
    from ai_edge_litert import schema_py_generated as schema

    def vector(name):
        return table("Tensor", name=name, shape=[1], shapeSignature=[-1])

    model = table("Model", version=3, buffers=[table("Buffer")])
    model.operatorCodes, model.subgraphs, model.signatureDefs = [], [], []
    for index, (key, code, output) in enumerate(
        [
            ("negate", schema.BuiltinOperator.NEG, "negated"),
            ("absolute", schema.BuiltinOperator.ABS, "size"),
        ]
    ):
        ends = {"inputs": [0], "outputs": [1]}
        model.operatorCodes.append(
            table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=code)
        )
        operators = [table("Operator", opcodeIndex=index, **ends)]
        tensors = [vector("arg0"), vector("Identity")]
        model.subgraphs.append(table("SubGraph", tensors=tensors, operators=operators, **ends))
        model.signatureDefs.append(
            table(
                "SignatureDef",
                signatureKey=key,
                subgraphIndex=index,
                inputs=[table("TensorMap", name="x", tensorIndex=0)],
                outputs=[table("TensorMap", name=output, tensorIndex=1)],
            )
        )
    return packed(model)
