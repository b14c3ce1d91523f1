"""The guide to the code names files and functions that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "internals.md").read_text()
PATH = r"(?:\w+/)+(?:\w+\.(?:py|md))?"


def located(path):
    return ROOT / path if path.startswith(("tests/", "docs/")) else ROOT / "vega_celery" / path


def test_every_path_exists():
    paths = set(re.findall(rf"(?<=[` ])({PATH})(?=[` ])", PAGE)) - {"vega_celery/", "faults/"}
    assert len(paths) > 50
    assert [path for path in paths if not located(path).exists()] == []


def test_every_folder_of_the_source_is_named():
    package = ROOT / "vega_celery"
    folders = {f"{file.parent.relative_to(package)}/" for file in package.glob("*/**/__init__.py")}
    below_an_edge = ("cli/", "django/")
    assert [it for it in folders if f"`{it}`" not in PAGE and not it.startswith(below_an_edge)] == []


def test_every_name_is_in_the_file_that_it_is_said_to_be_in():
    places = re.findall(rf"\| `({PATH})`, `([\w.]+)` \|", PAGE)
    places += [(path, name) for name, path in re.findall(rf"`([\w.]+)` in\s`({PATH})`", PAGE) if path.endswith(".py")]
    assert len(places) > 13

    def defines(path, name):
        return re.search(rf"^\s*(def |class )?{name}( =|:|\()", located(path).read_text(), re.MULTILINE)

    assert [(path, name) for path, name in places if not all(defines(path, part) for part in name.split("."))] == []
