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
