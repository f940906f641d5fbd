import asyncio
import base64
import contextlib
import gc
import gzip
import json
import socket
import ssl
import sys

import httpx
import httpx2
import pytest
from aiohttp import web

from ldai import MisuseError
from ldai.providers import Providers, Route
from ldai.testing import Kit, completion_flag, judge_flag
from tests.providers.helpers import (
    create_judge,
)
from tests.support.helpers import count_open_descriptors, run_script, wait_until
from tests.support.vendor import FakeVendor, reply_with_error, reply_with_score
from tests.support.vendor_replies import FakeResponse, build_chat_body

REQUIRED_HEADERS = {"host", "content-type", "content-length", "user-agent"}


def evaluate(route, **options):
    providers = Providers(routes={"test": route}, max_attempts=1, **options)
    with Kit({"accuracy": judge_flag()}, runner_factory=providers) as kit:
        return create_judge(kit).evaluate("q", "a")


def test_connection_is_reused_until_client_closes(make_routed_kit, vendor):
    kit = make_routed_kit("chat")
    assert all(create_judge(kit).evaluate("q", "a").success for _ in range(5))
    assert len({received.connection for received in vendor.requests}) == 1
    kit.ai.close()
    wait_until(lambda: vendor.open_connections == 0)
    assert create_judge(kit).evaluate("q", "a").success


def test_request_has_only_the_required_headers(make_routed_kit, vendor):
    assert create_judge(make_routed_kit("chat")).evaluate("q", "a").success
    assert set(map(str.lower, vendor.requests[0].headers)) == {*REQUIRED_HEADERS, "authorization"}


def test_repeated_event_loops_leak_no_descriptors(make_routed_kit, vendor):
    shared = create_judge(make_routed_kit("chat"))
    asyncio.run(shared.evaluate_async("q", "a"))
    before = count_open_descriptors()
    assert all(asyncio.run(shared.evaluate_async("q", "a")).success for _ in range(30))
    wait_until(lambda: count_open_descriptors() <= before)


def test_async_context_manager_closes_connections(vendor):
    async def main():
        async with Providers(routes={"test": vendor.route("chat")}) as providers:
            with Kit({"accuracy": judge_flag()}) as kit:
                await kit.ai.create_judge("accuracy", kit.context, runner=providers).evaluate_async(
                    "q", "a"
                )
        while vendor.open_connections:
            await asyncio.sleep(0.001)

    asyncio.run(main())
    assert len(vendor.requests) == 1


def test_garbage_collected_factory_closes_connections(kit, vendor):
    providers = Providers(routes={"test": vendor.route("chat")})
    assert kit.ai.create_judge("accuracy", kit.context, runner=providers).evaluate("q", "a").success
    del providers
    gc.collect()
    wait_until(lambda: vendor.open_connections == 0)


def test_fork_uses_new_connection_and_exits_without_output(vendor):
    source = """
        import gc, os, sys, warnings
        from ldai.providers import Providers
        from ldai.testing import Kit, judge_flag
        os.dup2(1, 2)
        warnings.simplefilter("ignore", DeprecationWarning)
        kit = Kit({"j": judge_flag(provider="openai")}, runner_factory=Providers())
        score = lambda: kit.ai.create_judge("j", kit.context).evaluate("q", "a").score
        assert score() == 0.75
        import logging; logging.getLogger("ldclient.util").disabled = True
        if os.fork() == 0:
            assert score() == 0.75
            kit.ai.close()
            gc.collect()
            sys.exit()
        assert os.wait()[1] == 0 and score() == 0.75
    """
    assert run_script(source, env=vendor.env()) == ""
    parent, child, parent_again = (received.connection for received in vendor.requests)
    assert parent == parent_again != child


def test_proxy_variables_are_used(vendor, monkeypatch):
    monkeypatch.setenv("http_proxy", vendor.url)
    monkeypatch.setenv("no_proxy", "")
    # The proxy answers itself, so nothing needs to listen at the route's own address.
    with FakeVendor() as origin:
        assert evaluate(origin.route("chat")).success
        assert (len(vendor.requests), len(origin.requests)) == (1, 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        assert evaluate(origin.route("chat")).success
        assert (len(vendor.requests), len(origin.requests)) == (1, 1)


async def copy_bytes(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(2**16):
            writer.write(data)


async def relay_to_origin(reader, writer, origin, greeting):
    origin_reader, origin_writer = await asyncio.open_connection("127.0.0.1", origin.port)
    writer.write(greeting)
    await asyncio.gather(copy_bytes(reader, origin_writer), copy_bytes(origin_reader, writer))


@contextlib.contextmanager
def start_proxy(origin, handle_connection):
    """Serve on the origin's event loop, and yield the port."""
    proxy = origin.run(asyncio.start_server(handle_connection, "127.0.0.1", 0))
    yield proxy.sockets[0].getsockname()[1]
    origin.loop.call_soon_threadsafe(proxy.close)
    origin.run(proxy.wait_closed())


def test_https_is_tunnelled_through_proxy(tmp_path, monkeypatch):
    origin, connect_requests = FakeVendor(), []
    monkeypatch.setenv("SSL_CERT_FILE", origin.use_tls(tmp_path))

    async def open_tunnel(reader, writer):
        connect_requests.append(await reader.readuntil(b"\r\n\r\n"))
        await relay_to_origin(reader, writer, origin, b"HTTP/1.1 200 OK\r\n\r\n")

    with origin, start_proxy(origin, open_tunnel) as port:
        monkeypatch.setenv("https_proxy", f"http://me:password@127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "")
        assert evaluate(origin.route("chat")).success
    assert base64.b64encode(b"me:password") in connect_requests[0]
    assert "proxy-authorization" not in origin.requests[0].headers


class SocksProxy:
    """A SOCKS5 server (RFC 1928 and 1929) that connects every client to `origin`."""

    def __init__(self, origin, credentials=None):
        self.origin, self.credentials = origin, credentials
        self.targets = []

    async def __call__(self, reader, writer):
        async def read_field():
            return await reader.readexactly((await reader.readexactly(1))[0])

        assert await reader.readexactly(1) == b"\x05"
        await read_field()
        writer.write(b"\x05\x02" if self.credentials else b"\x05\x00")
        if self.credentials:
            await reader.readexactly(1)
            is_valid = (await read_field(), await read_field()) == self.credentials
            writer.write(b"\x01\x00" if is_valid else b"\x01\x01")
            if not is_valid:
                return writer.close()
        is_name = (await reader.readexactly(4))[3] == 3
        host = await (read_field() if is_name else reader.readexactly(4))
        self.targets.append((host, int.from_bytes(await reader.readexactly(2))))
        return await relay_to_origin(reader, writer, self.origin, b"\x05\x00\x00\x01" + bytes(6))


@pytest.fixture
def set_proxy(monkeypatch):
    def set_proxy(url):
        for name in ("all_proxy", "http_proxy", "https_proxy"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("no_proxy", "")

    return set_proxy


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "SOCKS5"])
@pytest.mark.parametrize("uses_tls", [False, True])
def test_socks_proxy_carries_calls_and_streams(tmp_path, monkeypatch, set_proxy, scheme, uses_tls):
    origin = FakeVendor()
    if uses_tls:
        monkeypatch.setenv("SSL_CERT_FILE", origin.use_tls(tmp_path))
    proxy = SocksProxy(origin, (b"me", b"p#ss/w@rd"))
    flags = {"accuracy": judge_flag(), "bot": completion_flag()}
    with origin, start_proxy(origin, proxy) as port:
        set_proxy(f"{scheme}://me:p#ss%2Fw@rd@127.0.0.1:{port}")
        route = Route("chat", origin.url.replace("127.0.0.1", "localhost"))
        with Kit(flags, runner_factory=Providers(routes={"test": route})) as kit:
            assert [create_judge(kit).evaluate("q", "a").score for _ in range(3)] == [0.75] * 3
            origin.default = FakeResponse("Hello there")
            assert "".join(kit.ai.create_model("bot", kit.context).stream("Hi")) == "Hello there"
    # The proxy resolves the name, and the connection is reused.
    assert proxy.targets == [(b"localhost", origin.port)]
    assert set(map(str.lower, origin.requests[0].headers)) == REQUIRED_HEADERS


def test_socks_proxy_serves_concurrent_calls(vendor, set_proxy):
    barrier, proxy = asyncio.Barrier(30), SocksProxy(vendor)

    async def respond_together(received):
        await barrier.wait()
        return reply_with_score(0.75)

    async def evaluate_concurrently(judge):
        return await asyncio.gather(*(judge.evaluate_async("q", "a") for _ in range(30)))

    vendor.default = respond_together
    with start_proxy(vendor, proxy) as port:
        set_proxy(f"socks5://127.0.0.1:{port}")
        providers = Providers(routes={"test": vendor.route("chat")})
        with Kit({"accuracy": judge_flag()}, runner_factory=providers) as kit:
            results = asyncio.run(evaluate_concurrently(create_judge(kit)))
    assert [result.score for result in results] == [0.75] * 30 and len(proxy.targets) == 30


def test_rejected_socks_password_is_a_redacted_connection_failure(vendor, set_proxy):
    # httpcore leaves this socket to the garbage collector, whose warning would fail a later test.
    source = """
        from ldai.providers import Providers
        from ldai.testing import Kit, judge_flag
        flags = {"j": judge_flag(provider="openai")}
        with Kit(flags, runner_factory=Providers(max_attempts=1)) as kit:
            result = kit.ai.create_judge("j", kit.context).evaluate("q", "a")
        print(result.error_cause, result.error_message)
    """
    with start_proxy(vendor, SocksProxy(vendor, (b"me", b"right"))) as port:
        set_proxy(f"socks5://me:SECRET-word@127.0.0.1:{port}")
        output = run_script(source, env=vendor.env())
    assert output.startswith("connection ") and not vendor.requests
    assert "password" in output and "SECRET" not in output


def test_socks_proxy_without_extra_is_a_config_failure(vendor, set_proxy, monkeypatch):
    monkeypatch.setitem(sys.modules, "socksio", None)
    set_proxy(f"socks5://127.0.0.1:{vendor.port}")
    result = evaluate(vendor.route("chat"))
    assert result.error_cause == "config" and "'socks' extra" in result.error_message
    assert not vendor.requests


def test_ssl_cert_file_is_used(tmp_path, monkeypatch):
    server = FakeVendor()
    certificate = server.use_tls(tmp_path)
    with server:
        assert "certificate" in evaluate(server.route("chat")).error_message
        monkeypatch.setenv("SSL_CERT_FILE", certificate)
        assert evaluate(server.route("chat")).success


def test_custom_httpx_transport_is_used():
    transport = httpx.MockTransport(
        lambda _: httpx.Response(200, json=build_chat_body(FakeResponse('{"score": 1}')))
    )
    assert evaluate(Route("chat", "http://127.0.0.1"), transport=transport).score == 1


@pytest.mark.parametrize("transport", [httpx2.MockTransport(print), httpx.HTTPTransport()])
def test_invalid_transport_type_raises_misuse_error(transport):
    with pytest.raises(MisuseError, match=r"httpx\.AsyncBaseTransport"):
        Providers(transport=transport)


@pytest.mark.parametrize("password", ["SECRET#word", "SECRET/w@rd?"])
def test_proxy_password_is_sent_and_redacted(vendor, monkeypatch, password):
    monkeypatch.setenv("no_proxy", "")
    vendor.default = reply_with_error(f"Wrong password: {password}", 407)
    with FakeVendor() as origin:
        for port in (vendor.port, "port"):
            monkeypatch.setenv("http_proxy", f"http://me:{password}@127.0.0.1:{port}")
            assert "SECRET" not in evaluate(origin.route("chat")).error_message
    [received] = vendor.requests
    assert (
        base64.b64decode(received.headers["proxy-authorization"][6:]).decode() == f"me:{password}"
    )


def test_system_certificates_are_used(tmp_path, monkeypatch):
    server = FakeVendor()
    certificate = server.use_tls(tmp_path)
    monkeypatch.setattr(
        ssl.SSLContext, "set_default_verify_paths", lambda c: c.load_verify_locations(certificate)
    )
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", "")  # A new setting bypasses the cached SSL context.
    with server:
        assert evaluate(server.route("chat")).success


def test_connection_error_names_url_variable(monkeypatch):
    flags = {"accuracy": judge_flag(provider="litellm")}
    # A socket that does not listen refuses connections, and keeps other servers off its port.
    with socket.socket() as unused, Kit(flags, runner_factory=Providers(max_attempts=1)) as kit:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("LITELLM_BASE_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        assert "LITELLM_BASE_URL" in create_judge(kit).evaluate("q", "a").error_message


def test_unrequested_gzip_encoding_is_decoded(vendor):
    body = gzip.compress(json.dumps(build_chat_body(FakeResponse('{"score": 1}'))).encode())
    vendor.default = web.Response(body=body, headers={"Content-Encoding": "gzip"})
    assert evaluate(vendor.route("chat")).score == 1


def test_httpx_http_transport_is_supported(vendor):
    transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))
    assert evaluate(vendor.route("chat"), transport=transport).score == 0.75


def test_factory_dropped_at_end_of_event_loop_prints_nothing(vendor):
    source = """
        import asyncio, gc, os, sys
        from ldai import ChatRequest, LDMessage
        from ldai.providers import Providers
        from ldai.testing import Kit, completion_flag
        os.dup2(1, 2)
        with Kit({"bot": completion_flag(provider="openai")}) as kit:
            config = kit.ai.completion_config("bot", kit.context)
        async def main():
            await Providers()(config).run_chat(ChatRequest([LDMessage("user", "Hi")]))
        asyncio.run(main())
        gc.collect()
        assert not {"httpx", "pydantic", "botocore"} & sys.modules.keys()
    """
    assert run_script(source, env=vendor.env()) == ""
