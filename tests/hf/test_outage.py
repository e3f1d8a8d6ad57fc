"""A hub that fails is not a hub that lacks the file. The server is on this machine."""

import json
import os
import shutil
import socket
import sys
import threading
import time
import types
from http.server import ThreadingHTTPServer
from unittest import mock

import pytest
import torch.distributed as dist

from pgkit import ConfigError, Layout, ProcessGroupCollection
from pgkit.hf import PretrainedError, from_pretrained, iter_weights
from pgkit.testing import run_ranks
from pgkit.training import convert_config
from tests.hf import tiny
from tests.hf.test_sharded_download import Hub

pytestmark = pytest.mark.newest
GENERATION, SINGLE = "generation_config.json", "model.safetensors"
INDEX = f"{SINGLE}.index.json"


class FailingHub(Hub):
    """The ranks say in a file which request is to fail, and how."""

    def do_HEAD(self):
        name, fault = json.loads(self.server.orders.read_text())
        if name not in ("*", self.path.split("/")[-1]):
            super().do_HEAD()
        elif fault == "silence":
            self.rfile.read()  # until the client gives up
        elif fault != "hang up":
            self.send_response(fault)
            self.send_header("Content-Length", "0")
            self.end_headers()

    do_GET = do_HEAD


def load_through_faults(port, closed_port, root):
    assert "huggingface_hub.constants" not in sys.modules  # it reads these on import
    cache, endpoint = root / "cache", f"http://127.0.0.1:{port}"
    os.environ.update(
        HF_ENDPOINT=endpoint, HF_HOME=str(root), HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE="0"
    )
    from huggingface_hub import constants, file_download
    from huggingface_hub.utils import _http

    _http.time = types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None})  # between retries

    def fail(name, fault=None, *, forget=None):
        dist.barrier()
        if dist.get_rank() == 0:
            (root / "orders").write_text(json.dumps([name, fault]))
            for path in list(cache.glob(forget)) if forget else ():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        dist.barrier()

    def load():
        model = from_pretrained("team/tiny", groups=groups, wrap_with_ddp=False, progress=False)
        tiny.assert_same_bits(dict(iter_weights(model)), tiny.stored(root / "served"))
        return model[0].config.origin.generation_config

    def refused(name, cause):
        with pytest.raises(PretrainedError, match=f"hub did not give {name} of .*{cause}"):
            load()

    with ProcessGroupCollection.create(Layout(2)) as groups:
        shard = min(path.name for path in (root / "served").glob("*.safetensors"))
        faults = [(name, 503) for name in (GENERATION, SINGLE, INDEX, shard)]
        for name, fault in [*faults, *((GENERATION, code) for code in (500, 429, 401, 403))]:
            fail(name, fault, forget="*")
            refused(name, fault)
        fail(GENERATION, "hang up")
        refused(GENERATION, "[Dd]isconnected")
        fail(GENERATION, 404)  # as a mirror says it, without the hub's own header
        assert load() is None

        fail(GENERATION, "silence")
        with (
            mock.patch.object(constants, "HF_HUB_ETAG_TIMEOUT", 0.1),
            mock.patch.object(file_download, "_ETAG_RETRY_TIMEOUT", 0.1, create=True),
        ):
            refused(GENERATION, "timed out")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(str(port), str(closed_port))
        with (
            mock.patch.object(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template),
            mock.patch.object(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, create=True),
        ):
            refused(GENERATION, "refused")

        # A config object names the hub model that it came from.
        named = types.SimpleNamespace(
            name_or_path="team/tiny", to_json_string=(root / "served" / "config.json").read_text
        )
        fail(GENERATION, 503)
        with pytest.raises(ConfigError, match=f"hub did not give {GENERATION}"):
            convert_config(named, groups=groups)
        fail(None)
        assert convert_config(named, groups=groups).origin.generation_config["temperature"] == 0.25

        fail("*", 503)  # the cache is warm now
        assert load()["temperature"] == 0.25
        fail("*", 503, forget="*/.no_exist")  # as after snapshot_download
        assert load()["temperature"] == 0.25
        constants.HF_HUB_OFFLINE = True
        if hasattr(_http, "reset_sessions"):  # older clients look only when they make a session
            _http.reset_sessions()
        assert load()["temperature"] == 0.25
        fail("*", 503, forget=f"*/snapshots/*/{GENERATION}")
        assert load() is None
        fail("*", 503, forget=f"*/snapshots/*/{shard}")
        with pytest.raises(PretrainedError, match=f"no {shard} .* HF_HUB_OFFLINE is set"):
            load()


def test_an_outage_raises_on_every_rank_unless_the_cache_knows(tmp_path):
    model = tiny.reference("qwen3", num_hidden_layers=1)
    model.generation_config.update(do_sample=True, temperature=0.25)
    model.save_pretrained(tmp_path / "served", max_shard_size="30KB")
    with ThreadingHTTPServer(("127.0.0.1", 0), FailingHub) as server, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # and does not listen
        server.folder, server.fetched, server.orders = tmp_path / "served", [], tmp_path / "orders"
        threading.Thread(target=server.serve_forever).start()
        try:
            run_ranks(load_through_faults, 2, server.server_port, closed.getsockname()[1], tmp_path)
        finally:
            server.shutdown()
