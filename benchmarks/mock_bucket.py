"""moto's S3 on the loopback address, behind a delay, with a log of its requests and throttling."""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from pyarrow import fs

from univ_ray.storage import Location
from univ_ray.threads import ahead

_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


@dataclass
class Bucket:
    root: Location
    log: Path
    throttled: Path  # The server refuses requests until this file's modification time.

    def throttle(self, seconds: float) -> None:
        """Answer every request with 503 SlowDown, from now on for so long."""
        os.utime(self.throttled, (time.time() + seconds,) * 2)

    def uploaded(self, folder: Location) -> Location:
        """Copy a local folder to `data` in the bucket."""

        def put(name: str) -> None:
            (self.root / "data" / name).write_bytes((folder / name).read_bytes())

        list(ahead(put, [info.path.removeprefix(f"{folder}/") for info in folder.walk()], 16))
        return self.root / "data"

    def requests(self) -> list[str]:
        """List the requests so far, as `METHOD SIZE PATH`. A throttled one's method is `503`."""
        return self.log.read_text("utf-8").splitlines()

    @contextlib.contextmanager
    def counting(self, containing: str = "") -> Iterator[Counter[str]]:
        """Count the requests meanwhile whose path has that in it, and the `bytes` of the GETs."""
        counts: Counter[str] = Counter()
        start = len(self.requests())
        yield counts
        for line in self.requests()[start:]:
            method, size, path = line.split(" ", 2)
            if containing in path:
                counts.update({method: 1, "requests": 1, "bytes": int(size) * (method == "GET")})


@contextlib.contextmanager
def mock_bucket(delay: float) -> Iterator[Bucket]:
    """Serve `s3://bucket` to this process, and to those that it starts."""
    with tempfile.NamedTemporaryFile() as log, tempfile.NamedTemporaryFile() as throttled:
        command = [sys.executable, "-P", __file__, str(delay), log.name, throttled.name]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            assert server.stdout
            address = f"http://127.0.0.1:{int(server.stdout.readline())}"
            variables = {
                "AWS_ENDPOINT_URL": address,
                "AWS_ACCESS_KEY_ID": "test",
                "AWS_SECRET_ACCESS_KEY": "test",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            }
            try:
                with mock.patch.dict(os.environ, variables):
                    own = fs.S3FileSystem(endpoint_override=address, allow_bucket_creation=True)
                    own.create_dir("bucket")
                    yield Bucket(Location.of("s3://bucket"), Path(log.name), Path(throttled.name))
            finally:
                server.kill()


def serve(delay: float, log: str, throttled: str) -> None:
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server
    from werkzeug.wrappers import Request, Response

    s3 = create_backend_app("s3")
    lines = Path(log).open("a", buffering=1)  # noqa: SIM115

    def delayed(request: dict[str, Any], respond: Any) -> Any:
        def logged(status: str, headers: list[tuple[str, str]], *rest: Any) -> Any:
            size = next((value for name, value in headers if name.lower() == "content-length"), 0)
            method = "LIST" if "list-type" in request["QUERY_STRING"] else request["REQUEST_METHOD"]
            lines.write(f"{method} {size} {request['RAW_URI']}\n")
            return respond(status, headers, *rest)

        time.sleep(delay)
        if time.time() < Path(throttled).stat().st_mtime:
            Request(request).get_data()  # Else the client fails to send it, and never sees the 503.
            lines.write(f"503 0 {request['RAW_URI']}\n")
            return Response(_SLOW_DOWN, 503, content_type="application/xml")(request, respond)
        return s3(request, logged)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, delayed, threaded=True)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    serve(float(sys.argv[1]), *sys.argv[2:])
