"""The names of devices."""

_PROVIDER_SUFFIX = "ExecutionProvider"


def device_name(name: str) -> str:
    """Turns an ONNX Runtime provider's name into its device's. Other names stay as they are."""
    return name.removesuffix(_PROVIDER_SUFFIX).lower() if name.endswith(_PROVIDER_SUFFIX) else name
