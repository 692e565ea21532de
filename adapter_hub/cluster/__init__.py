"""The same hub on Ray Serve. This process is the front: it owns the catalog, and replicas run the engines."""

import importlib.util
import os
from typing import TYPE_CHECKING

from adapter_hub.errors import StartupError
from adapter_hub.serve import serve
from adapter_hub.settings import Settings

if TYPE_CHECKING:
    from adapter_hub.cluster.deployment import Cluster


def open_cluster(settings: Settings) -> "Cluster":
    if importlib.util.find_spec("ray") is None:
        raise StartupError("--replicas needs Ray. Install the extra, from the checkout: pip install '.[ray]'")
    # Ray reads both as it is imported. The second keeps a local Ray, which has no password, on loopback.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not settings.ray_address:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.setdefault("RAY_worker_niceness", "0")  # by default replicas yield to all other work
    from adapter_hub.cluster.deployment import Cluster

    return Cluster(settings)


def serve_on_ray(settings: Settings) -> None:
    with open_cluster(settings) as cluster:
        serve(settings, cluster.open_backends)
