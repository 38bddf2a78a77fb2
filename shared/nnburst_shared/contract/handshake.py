"""What a client and a driver tell each other before any work."""

import shlex

from .errors import DeviceUnavailableError

ON_DEMAND = "--on-demand"
"""Makes the daemon leave its parent, and write one of these lines to stdout unless it fails."""
READY = b"ready\n"
ADDRESS_IN_USE = b"in use\n"


def different_releases(client: str, driver: str, path: str) -> DeviceUnavailableError:
    """A side that does not name its release has an empty one."""
    client, driver = (release or "0.2.0 or earlier" for release in (client, driver))
    return DeviceUnavailableError(
        f"this client is nnburst {client}, but the driver at {path!r} is nnburst {driver}; "
        "install one release for both, and restart the one that changed "
        f"(`nnburst stop --address {shlex.quote(path)}` ends the driver)"
    )
