"""Made-up archives in the publishers' layouts, and a loopback server for them."""

import gzip
import io
import re
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from tests.corpus.helpers import pairs
from tests.lvbert import archives as lvbert

CHINESE = dict(
    zip("abcdefghijklmnopqrstuvwxyz", "我你他们的是在有不了大小中国人天地日月山水火木金土上", strict=True)
)


def lines(language, count, seed):
    """Line n is parallel across languages, and no two sets are alike."""
    rows = pairs(count, seed)
    if language in ("zh", "ja"):
        return ["".join(CHINESE.get(word[0].lower(), "下") for word in en.split()) + "。" for en, _ in rows]
    return [en if language == "en" else other for en, other in rows]


def plain(prefix, languages, count, seed):
    return {
        f"{prefix}.{code}": "".join(line + "\n" for line in lines(code, count, seed)) for code in languages
    }


def sgml(language, count, seed, kind="srcset", systems=("ref",)):
    segments = "".join(
        f'<seg id="{n}">{line}</seg>\n' for n, line in enumerate(lines(language, count, seed), 1)
    )
    documents = "".join(
        f'<doc sysid="{who}" docid="d{seed}">\n<p>\n{segments}</p>\n</doc>\n' for who in systems
    )
    return f'<{kind} setid="made-up" srclang="any">\n{documents}</{kind}>\n'


def news(prefix, source, target, count, seed):
    return {
        f"{prefix}-src.{source}.sgm": sgml(source, count, seed),
        f"{prefix}-ref.{target}.sgm": sgml(target, count, seed, "refset"),
    }


def talks(code):
    head = "<url>http://example.org/talk</url>\n<keywords>a,b</keywords>\n<talkid>1</talkid>\n"
    head += "<title>A Title</title>\n<description>It’s A Talk</description>\n"
    members = {f"de-en/train.tags.de-en.{code}": head + "".join(line + "\n" for line in lines(code, 67, 30))}
    for seed, name in enumerate(
        ["TED.dev2010", "TEDX.dev2012", "TED.tst2010", "TED.tst2011", "TED.tst2012"], 31
    ):
        body = sgml(code, 2, seed).replace("<p>\n", head)
        members[f"de-en/IWSLT14.{name}.de-en.{code}.xml"] = (
            f'<?xml version="1.0"?>\n<mteval>\n{body}</mteval>\n'
        )
    return members


def archives():
    """Each archive's name, and its members."""
    en_de, en_fr, en_ro, zh_en = ("en", "de"), ("en", "fr"), ("en", "ro"), ("zh", "en")
    giga = plain("giga-fren.release2.fixed", en_fr, 1250, 10)
    tatoeba = [f"{en}\t{de}{mark}\tCC-BY 2.0 (France)\r\n" for en, de in pairs(160, 40) for mark in ("", "!")]
    return {
        "wmt13/training-parallel-europarl-v7.tgz": plain("training/europarl-v7.de-en", en_de, 60, 1)
        | plain("training/europarl-v7.fr-en", en_fr, 30, 2),
        "wmt13/training-parallel-commoncrawl.tgz": plain("commoncrawl.de-en", en_de, 40, 3)
        | plain("commoncrawl.fr-en", en_fr, 30, 4),
        "wmt13/training-parallel-un.tgz": plain("un/undoc.2000.fr-en", en_fr, 20, 5),
        "wmt14/training-parallel-nc-v9.tgz": plain("training/news-commentary-v9.de-en", en_de, 20, 6)
        | plain("training/news-commentary-v9.fr-en", en_fr, 10, 7),
        "wmt16/training-parallel-nc-v11.tgz": plain(
            "training-parallel-nc-v11/news-commentary-v11.de-en", en_de, 25, 8
        ),
        "wmt16/training-parallel-ep-v8.tgz": plain("training-parallel-ep-v8/europarl-v8.ro-en", en_ro, 40, 9),
        "wmt10/training-giga-fren.tar": {
            f"{name}.gz": gzip.compress(text.encode()) for name, text in giga.items()
        },
        "setimes/en-ro.txt.zip": plain("SETIMES.en-ro", en_ro, 30, 11),
        "wmt18/training-parallel-nc-v13.tgz": plain(
            "training-parallel-nc-v13/news-commentary-v13.zh-en", zh_en, 30, 12
        ),
        "un/UNv1.0.en-zh.tar.gz": plain("en-zh/UNv1.0.en-zh", zh_en, 40, 13),
        "wmt13/test.tgz": {f"test/newstest2013-src.{code}.sgm": sgml(code, 3, 20) for code in en_de},
        "wmt14/test-full.tgz": news("test-full/newstest2014-deen", *en_de, 4, 21)
        | news("test-full/newstest2014-fren", *en_fr, 5, 22),
        "wmt16/dev.tgz": news("dev/newsdev2016-enro", *en_ro, 3, 23),
        "wmt16/test.tgz": news("test/newstest2016-enro", *en_ro, 6, 24),
        "wmt17/dev.tgz": news("dev/newsdev2017-zhen", *zh_en, 3, 25),
        "wmt17/test.tgz": news("test/newstest2017-zhen", *zh_en, 7, 26),
        "wmt18/test.tgz": news("test/newstest2018-zhen", *zh_en, 8, 27),
        "iwslt14/de-en.tgz": talks("de") | talks("en"),
        "kftt/kftt-data-1.0.tar.gz": {
            name: text
            for split, count in [("train", 50), ("dev", 3), ("test", 4), ("tune", 5)]
            for name, text in plain(
                f"kftt-data-1.0/data/orig/kyoto-{split}", ("ja", "en"), count, count
            ).items()
        },
        "tatoeba/deu-eng.zip": {"deu.txt": "".join(tatoeba), "_about.txt": "made up"},
        "wikitext/wikitext-103-v1.zip": {
            f"wikitext-103/wiki.{split}.tokens": " \n = Title = \n \n" + " a <unk> word @-@ like . \n" * count
            for split, count in [("train", 9), ("valid", 2), ("test", 3)]
        },
        **lvbert.archives(),
        **{
            f"multi30k/{name}.gz": text
            for split, count in [("train", 50), ("val", 3), ("test_2016_flickr", 4)]
            for name, text in plain(split, (*en_de, "fr", "cs"), count, count).items()
        },
    }


def pack(name, members):
    if isinstance(members, bytes):
        return members
    if isinstance(members, str):
        return gzip.compress(members.encode())
    packed = io.BytesIO()
    members = {path: data if isinstance(data, bytes) else data.encode() for path, data in members.items()}
    if name.endswith(".zip"):
        with zipfile.ZipFile(packed, "w") as archive:
            for path, data in members.items():
                archive.writestr(path, data)
    else:
        with tarfile.open(fileobj=packed, mode="w" if name.endswith(".tar") else "w:gz") as archive:
            for path, data in members.items():
                entry = tarfile.TarInfo(path)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return packed.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.partition("/")[2].partition("/")[2]
        wanted = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        start = int(wanted[1]) if wanted and server.resumes else 0
        server.requests.append((self.path, start))
        if name not in server.files:
            self.send_error(404)
            return
        data = server.files[name]
        self.send_response(416 if start >= len(data) else 206 if start else 200)
        if start:
            span = f"{start}-{len(data) - 1}" if start < len(data) else "*"
            self.send_header("Content-Range", f"bytes {span}/{len(data)}")
        self.send_header("Content-Length", str(len(data[start:])))
        self.end_headers()
        self.wfile.write(data[start : server.breaks.pop(name, None)])

    def log_message(self, *_):
        pass


@contextmanager
def serving(files):
    """Serves each file as /ANYTHING/NAME. `breaks` maps a name to where its next transfer stops."""
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.breaks, server.resumes = dict(files), [], {}, True
        server.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
