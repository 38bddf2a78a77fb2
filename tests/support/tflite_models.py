"""A .tflite model with two signatures, built for the occasion."""


def two_signatures():
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    def table(kind, **fields):
        made = getattr(schema, f"{kind}T")()
        vars(made).update(fields)
        return made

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
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())
