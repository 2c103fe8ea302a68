"""Reaching a store, a model server and the hub with a private authority, a proxy or a web identity.

Names under .test exist only for the proxy, so what reaches one has gone through it.
"""

import base64
import hashlib
import json
import os
import select
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import pytest
from minio.credentials import Credentials

from refine_core.config.authorities import EXTRA, trust_extra_authorities
from refine_core.errors import InputError, TransientError
from refine_core.storage.credentials import sts_endpoint
from refine_core.storage.pool import proxy_for
from refine_core.storage.s3 import S3Store
from tests.helpers import call
from tests.kube import PLATFORM_CHART, one, render
from tests.real.minio import KEY, SECRET, MinioServer
from tests.scripted_server import reply

pytestmark = pytest.mark.real
CLIENTS = """
import sys, requests
from refine_core.config.authorities import trust_extra_authorities
trust_extra_authorities()
from huggingface_hub import list_repo_refs
from refine_core.config.job import Endpoint
from refine_core.generation.endpoint import EndpointGenerator, Sampling
print(list_repo_refs("a/b").branches[0].name)
for url in sys.argv[1:]:
    generator = EndpointGenerator(Endpoint(model="m", url=url, retries=0))
    [answer] = generator.generate([[{"role": "user", "content": "Hello"}]], Sampling(2))
    print(answer.text, requests.get(url).status_code)
"""


def openssl(command, folder, text=b""):
    words = ["openssl", *command.split()]
    return subprocess.run(words, cwd=folder, input=text, check=True, capture_output=True).stdout


@contextmanager
def serving(handler, certs=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if certs:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certs / "public.crt", certs / "private.key")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def answering(body):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(text := json.dumps(body).encode())))
            self.end_headers()
            self.wfile.write(text)

        do_POST = do_GET

    return Handler


@pytest.fixture(autouse=True)
def own_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with patch.dict(os.environ, kept | {"TMPDIR": str(tmp_path)}, clear=True):
        yield


@pytest.fixture
def certs(tmp_path):
    (folder := tmp_path / "certs").mkdir()
    names = "IP:127.0.0.1,DNS:store.test,DNS:model.test,DNS:hub.test"
    command = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -keyout private.key -out public.crt"
    openssl(f"{command} -addext subjectAltName={names}", folder)
    return folder


@pytest.fixture
def tunnels(certs):
    """Set the variables that the chart gives a pod. Gives each tunnel's host and login."""
    opened = set()

    class Proxy(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            host, _, port = self.path.partition(":")
            opened.add((host, self.headers["Proxy-Authorization"]))
            with socket.create_connection(("127.0.0.1", int(port))) as far, suppress(OSError):
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                other = {far: self.connection, self.connection: far}
                while data := (end := select.select([*other], [], [])[0][0]).recv(2**16):
                    other[end].sendall(data)

    with serving(Proxy) as port:
        values = {"proxy": {"url": f"http://127.0.0.1:{port}", "except": [".corp.test"]}}
        objects = render(PLATFORM_CHART, authorities=(certs / "public.crt").read_text(), **values)
        variables = one(objects, "ConfigMap", "x-store")["data"]
        files = one(objects, "ConfigMap", "x-authorities")["data"]
        mounted = certs.parent / "mounted.crt"
        mounted.write_text(files[variables[EXTRA].removeprefix("/etc/refine-authorities/")])
        os.environ.update({k: v for k, v in variables.items() if "PROXY" in k})
        os.environ[EXTRA] = str(mounted)
        yield opened


def test_the_store_is_reached_through_the_proxy_with_a_private_authority(tunnels, tmp_path):
    (tmp_path / "data/runs").mkdir(parents=True)
    (file := tmp_path / "rows.txt").write_text("rows")
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
    with MinioServer(tmp_path, "https") as server:
        os.environ["AWS_ENDPOINT_URL"] = server.url
        with pytest.raises(InputError, match="not trusted"):
            S3Store("s3://runs").list("")
        call("data", "push", file, "s3://runs/")
        assert tunnels == set()
        os.environ["AWS_ENDPOINT_URL"] = f"https://store.test:{server.port}"
        os.environ["HTTPS_PROXY"] = os.environ["HTTPS_PROXY"].replace("//", "//me:p%40ss@")
        assert S3Store("s3://runs").read("rows.txt") == b"rows"
    assert tunnels == {("store.test", f"Basic {base64.b64encode(b'me:p@ss').decode()}")}


def test_so_are_the_hub_and_an_outside_model_but_not_a_pods_neighbor(tunnels, certs, server):
    refs = {"branches": [{"name": "main", "ref": "main", "targetCommit": "0"}]}
    refs |= {"tags": [], "converts": []}
    with serving(answering(refs | reply("far")[2]), certs) as port:
        env = os.environ | {"HF_ENDPOINT": f"https://hub.test:{port}", "HF_HUB_OFFLINE": "0"}
        # NO_PROXY has no entry for this spelling of loopback, as it has none for a pod's address.
        near = server.url.replace("127.0.0.1", "127.1")
        command = [sys.executable, "-c", CLIENTS, f"https://model.test:{port}/v1", near]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == ["main", "far 200", "ok 200"], done.stderr
    assert tunnels == {("hub.test", None), ("model.test", None)}


def test_what_is_in_the_cluster_never_goes_through_the_proxy(tunnels):
    near = ["minio:9000", "a.b.svc", "a.b.svc.cluster.local", "10.244.0.4", "[::1]", "a.corp.test"]
    assert [host for host in near if proxy_for(f"https://{host}")] == []
    assert proxy_for("http://store.test") is None
    assert proxy_for("https://store.test") == os.environ["HTTPS_PROXY"]


def test_a_private_authority_adds_to_the_public_ones(certs):
    os.environ[EXTRA] = str(certs / "public.crt")
    trust_extra_authorities()
    trusted = ssl.create_default_context(cafile=os.environ["SSL_CERT_FILE"]).get_ca_certs()
    names = [dict(part[0] for part in each["subject"]).get("commonName") for each in trusted]
    assert {"test", "ISRG Root X1"} <= {*names}
    for wrong in ("private.key", "absent"):
        os.environ[EXTRA] = str(certs / wrong)
        assert "holds no certificates" in call("--version", code=2).stderr


def test_a_web_identity_gets_its_key_from_the_stores_token_service(certs, tmp_path, monkeypatch):
    def encoded(content):
        return base64.urlsafe_b64encode(content).rstrip(b"=").decode()

    def token(audience):
        claims = {"sub": "job", "aud": audience, "iss": "test", "exp": int(time.time()) + 3600}
        parts = ({"alg": "RS256", "kid": "a"}, claims)
        text = ".".join(encoded(json.dumps(part).encode()) for part in parts)
        return f"{text}.{encoded(openssl('dgst -sha256 -sign private.key', certs, text.encode()))}"

    modulus = openssl("rsa -in private.key -noout -modulus", certs).decode().partition("=")[2]
    key = {"kty": "RSA", "alg": "RS256", "kid": "a", "e": "AQAB"}
    provider = {"issuer": "test", "keys": [key | {"n": encoded(bytes.fromhex(modulus))}]}
    (folder := tmp_path / "store/data/runs").mkdir(parents=True)
    (file := tmp_path / "token").write_text(token("jobs") + "\n")
    with serving(answering(provider)) as port:
        provider["jwks_uri"] = f"http://127.0.0.1:{port}"
        own = {"CONFIG_URL": provider["jwks_uri"], "CLIENT_ID": "jobs", "ROLE_POLICY": "readwrite"}
        own = {f"MINIO_IDENTITY_OPENID_{name}": value for name, value in own.items()}
        with MinioServer(folder.parents[1], **own) as server:
            server.wait_for_users()
            os.environ.update(AWS_ENDPOINT_URL=server.url, AWS_ENDPOINT_URL_STS=server.url)
            role = f"arn:minio:iam:::role/{encoded(hashlib.sha1(b'jobs').digest())}"
            os.environ.update(AWS_ROLE_ARN=role, AWS_WEB_IDENTITY_TOKEN_FILE=str(file))
            (store := S3Store("s3://runs")).write("a", b"mine")
            file.write_text(wrong := token("another"))
            assert store.read("a") == b"mine"
            monkeypatch.setattr(Credentials, "is_expired", lambda _: True)
            with pytest.raises(
                InputError, match=r"gave no key.*Client ID.*Check AWS_ROLE_ARN"
            ) as error:
                store.read("a")
            assert wrong not in str(error.value)
            file.write_text(token("jobs"))
            assert store.read("a") == b"mine"
    store.connection.stop_retrying()
    with pytest.raises(TransientError, match="gave no key") as error:
        store.read("a")
    assert file.read_text()[:20] not in str(error.value)
    file.unlink()
    with pytest.raises(InputError, match=r"AWS_WEB_IDENTITY_TOKEN_FILE names .* cannot be read"):
        S3Store("s3://runs")


def test_the_token_goes_to_the_regions_service_and_not_to_the_store():
    os.environ.update(AWS_ENDPOINT_URL="https://store.test", AWS_REGION="eu-west-3")
    assert sts_endpoint() == "https://sts.eu-west-3.amazonaws.com"
