"""Opens a report in Chromium, light and dark, and checks what is drawn: browser.py PAGE TEXT [SCREENSHOT_PREFIX]."""

import base64
import json
import os
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

LOOK = """
const all = (selector) => [...document.querySelectorAll(selector)];
const style = (element) => getComputedStyle(element);
const isInside = (text) => {
    const [inner, outer] = [text, text.closest('svg')].map((it) => it.getBoundingClientRect());
    return inner.left >= outer.left - 1 && inner.right <= outer.right + 1 && inner.top >= outer.top - 1;
};
return {
    title: document.title, text: document.body.innerText, paper: style(document.body).backgroundColor,
    active: all('script, img, link, iframe').length + performance.getEntriesByType('resource').length,
    plots: all('svg').map((it) => it.getBoundingClientRect().height),
    bars: all('svg')[0].querySelectorAll('rect').length,
    inks: [...all('svg text').map((it) => style(it).fill), ...all('td, dd, dt').map((it) => style(it).color)],
    marks: all('svg rect').map((it) => style(it).fill),
    clipped: all('svg text').filter((it) => !isInside(it)).map((it) => it.textContent),
    overflows: document.documentElement.scrollWidth > document.documentElement.clientWidth,
};
"""
FLAGS = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
FLAGS += " disable-sync window-size=1000,1700" + " no-sandbox" * (os.geteuid() == 0)


def luminance(colour):
    channels = [int(value) / 255 for value in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


def contrast(a, b):
    darker, lighter = sorted([luminance(a), luminance(b)])
    return (lighter + 0.05) / (darker + 0.05)


def call(path, body=None, method=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/session{path}", data, method=method)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as answer:
        return json.load(answer)["value"]


driver = subprocess.Popen(["chromedriver", "--port=0"], stdout=subprocess.PIPE, text=True)
try:
    port = next(found[1] for line in driver.stdout if (found := re.search(r"successfully on port (\d+)", line)))
    options = {"goog:chromeOptions": {"args": FLAGS.split()}}
    session = "/" + call("", {"capabilities": {"alwaysMatch": options}})["sessionId"]
    call(session + "/url", {"url": Path(sys.argv[1]).resolve().as_uri()})
    for scheme in ("light", "dark"):
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        call(session + "/goog/cdp/execute", {"cmd": "Emulation.setEmulatedMedia", "params": media})
        for prefix in sys.argv[3:]:
            Path(f"{prefix}-{scheme}.png").write_bytes(base64.b64decode(call(session + "/screenshot")))
        seen = call(session + "/execute/sync", {"script": LOOK, "args": []})
        assert seen["title"] == "ifs report" and seen["active"] == 0 and sys.argv[2] in seen["text"], seen
        assert len(seen["plots"]) == 3 and min(seen["plots"]) > 80 and seen["bars"] >= 2, seen
        assert not seen["clipped"] and not seen["overflows"], seen
        assert (luminance(seen["paper"]) < 0.1) == (scheme == "dark"), seen["paper"]
        assert all(contrast(ink, seen["paper"]) >= 4.5 for ink in seen["inks"]), seen
        assert all(contrast(mark, seen["paper"]) >= 2.5 for mark in seen["marks"]), seen
    call(session, method="DELETE")
finally:
    driver.terminate()
