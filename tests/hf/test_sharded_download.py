"""A model in several files, through the hub's real client, from a server on this machine."""

import hashlib
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch.distributed as dist

from pgkit import Layout, ProcessGroupCollection
from pgkit.hf import PretrainedError, from_pretrained, iter_weights
from pgkit.testing import run_ranks
from tests.hf import tiny

pytestmark = pytest.mark.newest
COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        *_, revision, name = self.path.split("/")
        file = self.server.folder / name
        data = file.read_bytes() if file.exists() else b""
        self.send_response(200 if file.exists() else 404)
        if not file.exists():
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(data).hexdigest())
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if self.command == "GET" and file.exists():
            self.server.fetched.append((revision, name))
            self.wfile.write(data)

    do_GET = do_HEAD

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched = tmp_path / "served", []
        tiny.reference("qwen3").save_pretrained(server.folder, max_shard_size="20KB")
        server.shards = sorted(path.name for path in server.folder.glob("*.safetensors"))
        assert len(server.shards) > 2
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def download_on_two_machines(port, caches):
    assert "huggingface_hub.constants" not in sys.modules  # it reads these on import
    os.environ.update(
        HF_ENDPOINT=f"http://127.0.0.1:{port}",
        HF_HOME=str(caches),
        HF_HUB_CACHE=str(caches / f"machine{dist.get_rank() // 2}"),
        HF_HUB_OFFLINE="0",
    )
    with ProcessGroupCollection.create(Layout(tp=2, pp=2)) as groups:
        try:
            model = from_pretrained("team/tiny", groups=groups, wrap_with_ddp="no", progress="no")
        except PretrainedError as error:
            return str(error)
        assert not hasattr(model[0], "ddp_config")
        return dict(iter_weights(model))


def test_each_machine_fetches_each_file_once_from_one_commit(hub, tmp_path):
    for weights in run_ranks(download_on_two_machines, 4, hub.server_port, tmp_path):
        tiny.assert_same_bits(weights, tiny.stored(hub.folder))
    fetched = [entry for entry in hub.fetched if entry[1] in hub.shards]
    assert sorted(fetched) == sorted([(COMMIT, name) for name in hub.shards] * 2)


def test_a_file_that_the_hub_lacks_is_named_on_every_rank(hub, tmp_path):
    (hub.folder / hub.shards[1]).unlink()
    for message in run_ranks(download_on_two_machines, 4, hub.server_port, tmp_path):
        assert f"There is no {hub.shards[1]} in team/tiny" in message
