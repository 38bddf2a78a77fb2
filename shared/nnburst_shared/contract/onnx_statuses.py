"""ONNX Runtime's status codes: their names in messages, and its exceptions for them."""

_STATUSES = {
    1: ("FAIL", "Fail"),
    2: ("INVALID_ARGUMENT", "InvalidArgument"),
    3: ("NO_SUCHFILE", "NoSuchFile"),
    4: ("NO_MODEL", "NoModel"),
    5: ("ENGINE_ERROR", "EngineError"),
    6: ("RUNTIME_EXCEPTION", "RuntimeException"),
    7: ("INVALID_PROTOBUF", "InvalidProtobuf"),
    8: ("MODEL_LOADED", "ModelLoaded"),
    9: ("NOT_IMPLEMENTED", "NotImplemented"),
    10: ("INVALID_GRAPH", "InvalidGraph"),
    11: ("EP_FAIL", "EPFail"),
    12: ("MODEL_LOAD_CANCELED", "ModelLoadCanceled"),
    13: ("MODEL_REQUIRES_COMPILATION", "ModelRequiresCompilation"),
    14: ("NOT_FOUND", "NotFound"),
}


def status_name(code: int) -> str:
    return _STATUSES.get(code, _STATUSES[1])[0]


def exception_name(code: int) -> str:
    return _STATUSES.get(code, _STATUSES[1])[1]
