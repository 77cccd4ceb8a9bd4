"""The server on a loopback port, with a real client and many requests at once."""

import http.client
import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from libretranslatepy import LibreTranslateAPI

import fairseq_ext
from tests.serving.helpers import PAIR, call, post, running, wait_until


@pytest.fixture(scope="module")
def port():
    with running() as server:
        yield server.port


def test_a_real_client_with_a_key():
    with running("sesame") as server:
        address = f"http://127.0.0.1:{server.port}"
        client = LibreTranslateAPI(address, "sesame")
        assert client.translate("grüß & dich\r\n\n  so", "en", "de") == "GRÜSS & DICH\r\n\n  SO"
        assert client.languages() == [
            {"code": "en", "name": "English", "targets": ["de"]},
            {"code": "de", "name": "German", "targets": []},
        ]
        assert [post(server.port, {"q": "a", **key})[0] for key in ({}, {"api_key": "sésame"})] == [403, 403]
        assert post(server.port, {"q": "a"}, "/detect")[0] == 403


def test_lists_alternatives_and_other_spellings_of_a_language(port):
    assert post(port, {"q": ["a", "", "b\nc"], "source": "auto", "target": "de-DE", "alternatives": 1})[
        1
    ] == {
        "translatedText": ["A", "", "B\nC"],
        "detectedLanguage": [{"language": "en", "confidence": pytest.approx(0, abs=50)}] * 3,
        "alternatives": [["A!"], [], ["B!\nC!"]],
    }
    form = "".join(
        f'--x\r\nContent-Disposition: form-data; name="{k}"\r\n\r\n{v}\r\n'
        for k, v in (PAIR | {"q": "a"}).items()
    )
    assert post(port, form + "--x--", **{"Content-Type": "multipart/form-data; boundary=x"}) == (
        200,
        {"translatedText": "A"},
    )


def test_html_keeps_its_tags_and_its_text_stays_text(port):
    given = '<p id=a>one <a href="x">two</a> &lt;script&gt; &amp; &eacute;</p>\n<pre>a &lt; b</pre><script>a<b</script>'
    expected = given.replace("one", "ONE").replace("two", "TWO").replace("&eacute;", "É")
    assert post(port, {"q": given, "format": "html"})[1] == {"translatedText": expected}


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({}, 400, "q must"),
        ({"q": [1]}, 400, "q must"),
        ({"q": "a", "target": "fr"}, 400, "en to de"),
        ({"q": "a", "source": ["en"]}, 400, "source"),
        ({"q": "a", "format": "pdf"}, 400, "format"),
        ({"q": "a", "alternatives": -1}, 400, "alternatives"),
        ({"q": "\ud800"}, 400, "UTF-8"),
        ({"q": "a" * 201}, 400, "200 characters"),
        ("[" * 5000, 400, "JSON"),
        (b"\xff", 400, "UTF-8"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_bad_requests(port, body, status, named):
    found, reply = post(port, body)
    assert found == status and named in reply["error"]


def test_a_large_body_is_refused_before_it_is_sent(port):
    assert post(port, None, **{"Content-Length": str(10**9)})[0] == 413


def test_waiting_requests_share_a_batch_and_a_full_queue_is_refused():
    with running(queue=31) as server, ThreadPoolExecutor(32) as pool:
        server.model.go.clear()
        first = pool.submit(post, server.port, {"q": "first"})
        server.model.busy.wait(60)
        replies = [pool.submit(post, server.port, {"q": f"a{n}\nb{n}"}) for n in range(31)]
        wait_until(lambda: len(server.batcher.waiting) == 31)
        assert post(server.port, {"q": "late"})[0] == 429
        server.model.go.set()
        assert [each.result()[1]["translatedText"] for each in replies] == [f"A{n}\nB{n}" for n in range(31)]
        assert (first.result()[0], server.model.batches) == (200, [1, 62])


def test_work_stops_for_a_client_that_hung_up(monkeypatch, caplog):
    monkeypatch.setattr("fairseq_ext.serving.batcher.TURN_SECONDS", 0)
    with running() as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        connection.request("POST", "/translate", "q=endless&source=en&target=de")
        assert server.model.busy.wait(60)
        connection.close()
        assert server.model.stopped.wait(60)
        assert post(server.port, {"q": "next one"}) == (200, {"translatedText": "NEXT ONE"})
    assert server.model.batches == [1]
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_cut_translation_is_marked_and_is_no_alternative(port):
    assert post(port, {"q": "a\nstump"})[1] == {"translatedText": "A\nSTUMP", "cut": True}
    assert post(port, {"q": ["a", "stump", "ok", "ok\nb"], "alternatives": 1})[1] == {
        "translatedText": ["A", "STUMP", "OK", "OK\nB"],
        "alternatives": [["A!"], [], [], ["OK\nB!"]],
        "cut": [False, True, False, False],
    }


def test_the_endpoints_that_clients_start_with(port):
    assert json.loads(call(port, "GET", "/health").body) == {"status": "ok"}
    settings = json.loads(call(port, "GET", "/frontend/settings").body)
    assert (settings["charLimit"], settings["keyRequired"], settings["supportedFilesFormat"]) == (
        200,
        False,
        [],
    )
    assert settings["language"]["target"] == {"code": "de", "name": "German"}
    client = LibreTranslateAPI(f"http://127.0.0.1:{port}")
    best, *_ = client.detect("Wo ist bitte der nächste Bahnhof?")
    assert best["language"] == "de" and 90 < best["confidence"] <= 100
    assert client.detect("Où est la gare la plus proche, s'il vous plaît ?")[0]["confidence"] < 5
    assert post(port, {}, "/detect")[0] == 400


@pytest.fixture(scope="module")
def many():
    with running(
        others=[("en", "zh_Hant"), ("en", "pt_br"), ("fra", "de"), ("fra", "zh"), ("fra", "pt")]
    ) as server:
        yield server.port


@pytest.mark.parametrize(
    ("source", "target", "model"),
    [
        ("en", "zh-Hant", "en-zh_Hant"),
        ("en", "zt", "en-zh_Hant"),
        ("en", "zh", None),
        ("en", "zh-Hans", None),
        ("fr", "zh-Hans", "fra-zh"),
        ("fr", "zh-Hant", None),
        ("en", "pt-BR", "en-pt_br"),
        ("en-US", "pb", "en-pt_br"),
        ("fr", "pt-BR", "fra-pt"),
        ("en", "-x-" * 30, None),
    ],
)
def test_libretranslates_codes_find_their_model(many, source, target, model):
    status, reply = post(many, {"q": "a", "source": source, "target": target})
    assert (status, reply.get("translatedText")) == ((200, f"A {model}") if model else (400, None))


def test_languages_are_listed_by_libretranslates_codes(many):
    listed = {each["code"]: each["targets"] for each in json.loads(call(many, "GET", "/languages").body)}
    assert (listed["en"], listed["fr"]) == (["de", "zh-Hant", "pt-BR"], ["de", "zh-Hans", "pt"])
    assert listed.keys() == {"en", "fr", *listed["en"], *listed["fr"]}


def test_auto_sends_each_text_to_the_model_of_its_language(many):
    texts = [
        "<p title='Where is it?'>Where is the station?",
        "<style>the: of and the with</style>Où est la gare ?",
    ]
    reply = post(many, {"q": texts, "source": "auto", "format": "html"})[1]
    assert [each["language"] for each in reply["detectedLanguage"]] == ["en", "fr"]
    assert [text.endswith("fra-de") for text in reply["translatedText"]] == [False, True]


def test_auto_refuses_a_language_without_a_model(port):
    status, reply = post(port, {"q": ["Where is it?", "Je suis très fatigué ce soir."], "source": "auto"})
    assert status == 400 and "French" in reply["error"]


def test_only_known_hosts_and_origins_are_served(port):
    def allowed(port, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        replies = (
            call(port, "OPTIONS", "/translate", **headers),
            call(port, "POST", "/translate", Origin=origin),
        )
        return [reply.headers["Access-Control-Allow-Origin"] for reply in replies]

    for host in "localhost:5000", "LOCALHOST", "[::1]:80", "127.0.0.1":
        assert post(port, {"q": "a"}, Host=host)[0] == 200
    for host in "site.example", "localhost.site.example", "127.0.0.1.site.example:80", "[", "":
        status, reply = post(port, {"q": "a"}, Host=host)
        assert status == 403 and "--allow-host" in reply["error"]
    assert allowed(port, "https://site.example") == [None, None]
    with running(hosts=["site.example"], origins=["https://site.example"]) as server:
        assert post(server.port, {"q": "a"}, Host="site.example:443")[0] == 200
        assert allowed(server.port, "https://site.example") == ["https://site.example"] * 2
        assert allowed(server.port, "https://other.example") == [None, None]


def test_an_origin_needs_its_scheme(cli):
    assert cli("serve", "model.pt", "--allow-origin", "site.example").refused("--allow-origin", "https://")


def test_the_server_does_not_sample(cli):
    assert cli("serve", "model.pt", "--sampling").refused("--sampling")


@pytest.mark.slow
def test_the_command_needs_no_torch_for_onnx_and_finishes_accepted_work_on_sigterm(cli, toy_data):
    lines = (toy_data / "raw/test.en").read_text().splitlines()
    model = Path(__file__).parents[1] / "formats/v2/onnx"
    code = "import sys; sys.modules['torch'] = None; from fairseq_ext.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "serve", model, "--port=0", "--allow-host=A.example"]
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as child,
        ThreadPoolExecutor(32) as pool,
    ):
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)", child.stderr.readline())[1])
            replies = pool.map(lambda line: post(port, {"q": line})[1]["translatedText"], lines * 2)
            assert list(replies) == fairseq_ext.load(model).translate(lines) * 2
            assert [post(port, {"q": "a"}, Host=host)[0] for host in ("a.example", "b.example")] == [200, 403]
            assert post(port, {"q": "<p>We sleep.", "source": "auto", "format": "html"})[0] == 200
            assert cli("serve", model, "--port", port).refused("cannot listen")

            body = json.dumps(PAIR | {"q": lines}).encode()
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request(
                "POST",
                "/translate",
                body[:9],
                {"Content-Type": "application/json", "Content-Length": len(body)},
            )
            post(port, {"q": "a"})  # by now it has read the other one's head
            child.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            connection.send(body[9:])
            assert len(json.load(connection.getresponse())["translatedText"]) == len(lines)
            assert child.wait(60) == 0
        finally:
            child.kill()
