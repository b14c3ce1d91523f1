"""The pure rules by which tasks are searched and failures are grouped."""

import json
import unicodedata

import pytest

from vega_celery.lifecycle.search import fold, place


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ("émilie muller", "Émilie Müller"),
        ("MÜLLER", unicodedata.normalize("NFD", "Müller")),
        ("иванов", "Иванов"),
        ("strasse", "Straße"),
        ("lodz oresund", "Łódź Øresund"),
        ("istanbul", "İSTANBUL"),
        ("οδοσ", "ΟΔΌΣ"),
        ("order 42", "\uff2f\uff52der\u00a0\uff14\uff12"),
        ("ガ", "ｶﾞ"),
    ],
)
def test_case_accents_and_form_do_not_count(typed, text):
    assert fold(typed) == fold(text)


@pytest.mark.parametrize(("typed", "text"), [("か", "が"), ("하", "한"), ("कु", "क")])
def test_marks_that_make_another_letter_do(typed, text):
    assert fold(typed) not in fold(text)


def test_the_place_is_the_deepest_frame_that_does_not_only_pass_the_error_on():
    def place_of(*paths):
        frames = "".join(f'  File "{path}", line {n}, in f{n}\n    code\n' for n, path in enumerate(paths))
        return place(json.dumps({"traceback": frames}, separators=(",", ":")).encode())

    assert (
        place_of("/releases/1/shop/tasks.py") == place_of("C:\\releases\\2\\shop\\tasks.py") == "shop/tasks.py:0 in f0"
    )
    assert place_of("shop.py", "/lib/requests/api.py", "/lib/celery/app/task.py") == "requests/api.py:1 in f1"
    assert place_of("/proj/celery/tasks.py", "/lib/vega_celery/handles/handle.py") == "celery/tasks.py:0 in f0"
    assert place_of("/lib/vega_celery/worker/running.py") is None
