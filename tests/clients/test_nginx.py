"""The manual's two replicas behind nginx, with only the ports changed. Skipped where nginx is not installed."""

import re
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import openai
import pytest
from conftest import ROOT, Serve, Server

ENDLESS: dict[str, Any] = {"model": "scripted", "prompt": "#", "temperature": 0, "max_tokens": 10**6}


@contextmanager
def nginx(folder: Path, replicas: list[Server]) -> Iterator[str]:
    (site,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/replicas.md").read_text("utf-8"), re.DOTALL)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    addresses = [f"127.0.0.1:{port}", *(replica.url.removeprefix("http://") for replica in replicas)]
    site = re.sub(r"127\.0\.0\.1:808(\d)", lambda found: addresses[int(found[1])], site)
    places = "".join(f"{kind}_temp_path {kind};" for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    config = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {places} {site} }}"
    (folder / "nginx.conf").write_text(config)
    with subprocess.Popen(["nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            while not (folder / "pid").exists():
                assert process.poll() is None
                time.sleep(0.05)
            yield f"http://{addresses[0]}"
        finally:
            process.terminate()


def running(replica: Server) -> bool:
    return 'tare_requests_running{model="scripted"} 1' in urlopen(f"{replica.url}/metrics").read().decode()


@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")
def test_a_replica_drains_and_no_request_fails(serve: Serve, tmp_path: Path) -> None:
    replicas = [serve("scripted", "-c", "1024k") for _ in range(2)]
    with nginx(tmp_path, replicas) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

        def others_are_answered() -> bool:
            return all(
                client.completions.create(**ENDLESS | {"prompt": "E"}).choices[0].text == "ND!" for _ in range(9)
            )

        with client.completions.create(**ENDLESS, stream=True) as stream:
            assert next(stream).choices[0].text == "#"
            (leaving,) = filter(running, replicas)
            (staying,) = (replica for replica in replicas if replica is not leaving)
            leaving.process.terminate()
            # The other replica is as busy, so nginx tries the one that is draining too.
            with client.completions.create(**ENDLESS, stream=True) as second:
                next(second)
                assert others_are_answered() and running(staying)
                assert 'tare_responses_total{status="503"}' in urlopen(f"{leaving.url}/metrics").read().decode()
            assert all(next(stream).choices[0].text == "#" for _ in range(2000)) and leaving.process.poll() is None
        assert leaving.process.wait(timeout=120) == 0
        assert others_are_answered()
