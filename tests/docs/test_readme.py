"""The README's example, run as written but for its two addresses, with an ordinary `celery worker`."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

README = Path(__file__).parents[2] / "README.md"
REPORT = """
print(handle.get(), *{node.snapshot.state for node in handle.tree().walk()})
"""


@pytest.mark.parametrize("bare", ["postgres"], indirect=True)
def test_the_first_screen_runs(bare, tmp_path):
    shop, calls = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    shop = shop.replace("redis://localhost", bare.conf["broker_url"]).replace("postgresql://localhost/shop", bare.url)
    (tmp_path / "shop.py").write_text(shop)
    worker = subprocess.Popen(
        [sys.executable, "-m", "celery", "-A", "shop", "worker", "--concurrency", "2"],
        cwd=tmp_path,
        start_new_session=True,
    )
    try:
        script = calls.replace("timeout=10", "timeout=60") + REPORT
        printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    finally:
        os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
    assert printed == "5900 cents, in stock success\n"


def test_every_link_between_pages_leads_somewhere():
    for page in (README, *README.parent.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings], page.name
