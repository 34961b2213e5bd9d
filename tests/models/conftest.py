import os
from pathlib import Path

import certifi
import pytest

from helix_dbos.models.resolve import resolve_model
from tests.support.provider_protocols import PROTOCOLS
from tests.support.provider_servers import ProviderServer


@pytest.fixture(scope="session")
def one_certificate(tmp_path_factory):
    """A short list of authorities: nothing here uses TLS, and each new client would parse the full one."""
    end = "-----END CERTIFICATE-----\n"
    path = tmp_path_factory.mktemp("tls") / "authorities.pem"
    path.write_text(Path(certifi.where()).read_text("utf-8").partition(end)[0] + end, "utf-8")
    return str(path)


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch, one_certificate):
    """Keep a developer's own keys and endpoints out of these tests."""
    for name in list(os.environ):
        if name.startswith(
            ("OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "OPENROUTER_", "AZURE_", "OLLAMA_", "AWS_")
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("SSL_CERT_FILE", one_certificate)


@pytest.fixture(params=PROTOCOLS)
async def server(request, monkeypatch, no_real_provider):
    async with ProviderServer(PROTOCOLS[request.param]) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
async def model(server):
    model = resolve_model(server.protocol.model)
    yield model
    await model.aclose()
