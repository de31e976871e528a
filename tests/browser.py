"""Headless Chromium, driven through its DevTools pipe. It resolves no names, so it reaches files and loopback alone."""

import base64
import json
import os
import select
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
_FLAGS = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-first-run --no-proxy-server"
_PATIENCE_SECONDS = 90


class Browser:
    """One tab. `errors` collects what its console reports as such, blocked content among that."""

    def __init__(self, process):
        self.process, self.unread, self.calls, self.session, self.errors = process, b"", 0, {}, []
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **tab)
        self.call("Log.enable")

    def call(self, method, **params):
        self.calls += 1
        message = {"id": self.calls, "method": method, "params": params} | self.session
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._next_message()).get("id") != self.calls:
            if answer.get("method") == "Log.entryAdded" and answer["params"]["entry"]["level"] == "error":
                self.errors.append(answer["params"]["entry"]["text"])
        assert "error" not in answer, answer
        return answer["result"]

    def open(self, url, width, height):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Page.navigate", url="about:blank")  # so that the last page is not taken for the new one
        self.wait_for("location.href == 'about:blank'")
        self.call("Page.navigate", url=url)
        self.wait_for("location.href != 'about:blank' && document.readyState == 'complete'")

    def value(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def wait_for(self, expression):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not (found := self.value(expression)):
            assert time.monotonic() < deadline, f"never true: {expression}"
            time.sleep(0.1)
        return found

    def screenshot(self, path):
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))

    def _next_message(self):
        while b"\0" not in self.unread:
            assert select.select([self.process.stdout], [], [], _PATIENCE_SECONDS)[0], "Chromium does not answer"
            part = os.read(self.process.stdout.fileno(), 1 << 20)
            assert part, "Chromium has ended"
            self.unread += part
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)


@contextmanager
def chromium(profile):
    flags = [*_FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", f"--user-data-dir={profile}"]
    # Chromium reads commands from descriptor 3, and answers on 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, "--remote-debugging-pipe"]
    with subprocess.Popen([*command, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
