"""Reading an S3 object in one request. pyarrow asks for its size first, which makes two."""

import threading
from functools import cache
from typing import Any

from pyarrow.fs import S3FileSystem

from univ_ray.threads import IN_FLIGHT

_MAKING_CLIENT = threading.Lock()


def read_object(fs: S3FileSystem, path: str) -> bytes | None:
    """Get an object from the server that `fs` talks to, or None if that fails in any way."""
    from botocore.exceptions import BotoCoreError, ClientError

    _, (options,) = fs.__reduce__()  # A worker's environment may not name the driver's server.
    server = options["endpoint_override"]
    if server and "://" not in server:
        server = f"{options['scheme']}://{server}"
    bucket, _, key = path.partition("/")
    try:
        with _MAKING_CLIENT:
            client = _client(server, fs.region)
        return client.get_object(Bucket=bucket, Key=key)["Body"].read()
    except (BotoCoreError, ClientError):
        return None


@cache
def _client(server: str, region: str) -> Any:
    import boto3
    from botocore.config import Config

    config = Config(max_pool_connections=IN_FLIGHT, parameter_validation=False)
    return boto3.Session().client("s3", region or None, endpoint_url=server or None, config=config)
