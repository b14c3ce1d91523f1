"""Pickles and stored errors name classes by their modules. Each release must load those of the other."""

import pickle
import subprocess
import sys
from contextlib import closing

import pytest

import vega_celery
from tests.conftest import open_site
from tests.upgrade import pickles
from tests.upgrade.released import Released


@pytest.fixture(scope="module")
def released(request, installed, tmp_path_factory):
    with open_site(request, tmp_path_factory.mktemp("pickles"), "sqlite") as site:
        site.modules[1:] = []
        with closing(Released(installed, site, "caller")) as process:
            yield process


def test_this_code_loads_what_the_released_code_pickled(released):
    assert pickles.described(released.call(pickles.dumped)) == pickles.described(pickles.dumped())


def test_the_released_code_loads_what_this_code_pickled(released):
    assert released.call(pickles.described, pickles.dumped()) == pickles.described(pickles.dumped())


def test_a_released_handle_loads_in_a_process_that_has_imported_nothing(released):
    dumped = released.call(pickles.dumped)["handle"]
    assert b"vega_celery.runtime.handle" in dumped
    assert type(pickle.loads(dumped)) is vega_celery.Handle
    script = "import pickle, sys; handle = pickle.load(sys.stdin.buffer); print(type(handle).__name__, handle.id)"
    loaded = subprocess.run([sys.executable, "-c", script], input=dumped, capture_output=True)
    assert loaded.stdout == b"Handle order-42\n", loaded.stderr


def test_every_error_is_stored_under_the_module_that_the_released_code_has_it_in(released):
    theirs = released.call(pickles.error_modules)
    assert len(theirs) > 10
    assert theirs.items() <= pickles.error_modules().items()
