"""What an exception is after it has been stored and read again."""

import base64
import builtins
import dataclasses
import gc
import io
import json
import pickle
import subprocess
import sys
import types
import urllib.error
from pathlib import Path

import httpx
import psycopg
import pydantic
import pytest
import requests
import sqlalchemy
from django.core.exceptions import ValidationError as DjangoValidationError
from django.utils.functional import lazy
from pydantic_core import PydanticCustomError

from vega_celery import JoinFailed
from vega_celery.runtime import codec

SECRET = "hunter2"
ADVICE = "was not kept.*inside the step"


def read(stored):
    return codec.decode_error(stored, ["application/json"])


def copy_of(error):
    """The error after two stores, as when it leaves a step and then its workflow. No secret may be stored."""
    for _ in range(2):
        stored = codec.encode_error(error, "json")
        assert SECRET.encode() not in stored + base64.b64decode(json.loads(stored).get("state", ""))
        error = read(stored)
    return error


def raised_by(function, *args, **kwargs):
    with pytest.raises(Exception) as raised:
        function(*args, **kwargs)
    return raised.value.with_traceback(None)


def define():
    class Refused(LookupError):
        pass

    class Declined(Refused):
        def __init__(self, card, *, code):
            super().__init__(f"{card} was declined")
            self.code = code

    return Refused, Declined


def test_a_class_in_a_function_is_matched_by_each_of_its_definitions():
    stored = codec.encode_error(define()[1]("visa", code=51), "json")
    definitions = [*define(), *define()]
    error = read(stored)
    assert all(isinstance(error, kind) for kind in definitions)
    assert (error.code, error.args, str(error)) == (51, ("visa was declined",), "visa was declined")
    assert not isinstance(copy_of(definitions[0]()), definitions[1])


def test_the_readers_own_definition_is_matched_among_many_and_the_rest_are_not_kept_alive():
    _, own = define()
    others = [define() for _ in range(300)]
    error = copy_of(own("visa", code=51))
    assert isinstance(error, own)
    assert len(type(error).__mro__) < len(others)


def test_a_substitute_may_derive_from_a_frozen_class_or_from_a_joins_error():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    class Partly(JoinFailed):
        pass

    assert (copy_of(Frozen(51)).code, copy_of(Partly("some")).failures) == (51, [])


def make_class():
    class Made(Exception):
        pass

    return Made


First, Second = make_class(), make_class()


def test_classes_of_one_factory_are_told_apart_by_the_names_that_their_module_gives_them():
    assert (type(copy_of(First())), type(copy_of(Second()))) == (First, Second)


class ClientError(Exception):
    registered = []  # noqa: RUF012

    def __init_subclass__(cls):
        cls.registered.append(cls.__name__)

    def __init__(self, response, operation):
        super().__init__(f"{operation} failed")
        self.response = response


def test_a_class_that_is_gone_leaves_its_bases_and_attributes():
    stored = codec.encode_error(type("Gone", (ClientError, KeyError), {})({"Code": 404}, "get"), "json")
    gc.collect()
    ClientError.registered.clear()
    error = copy_of(read(stored))
    assert all(isinstance(error, kind) for kind in (ClientError, KeyError, codec.RemoteError))
    assert (type(error).__name__, error.response, ClientError.registered) == ("Gone", {"Code": 404}, [])
    with pytest.raises(AttributeError, match=ADVICE):
        error.explain()


def test_a_class_that_is_made_after_the_copy_matches_it_too():
    error = copy_of(type("NoSuchKey", (ClientError,), {})({}, "get"))
    ClientError.registered.clear()
    late, other = type("NoSuchKey", (ClientError,), {}), type("NoSuchBucket", (ClientError,), {})
    assert (isinstance(error, late), isinstance(error, other)) == (True, False)
    assert ClientError.registered == ["NoSuchKey", "NoSuchBucket"]


def test_a_process_that_lacks_a_module_imports_nothing_and_passes_the_bases_on(monkeypatch):
    module = types.ModuleType("shop")
    module.Base = type("Base", (OSError,), {"__module__": "shop"})
    module.Late = type("Late", (module.Base,), {"__module__": "shop"})
    monkeypatch.setitem(sys.modules, "shop", module)
    stored = codec.encode_error(module.Late(2, "gone"), "json")
    stub = sys.modules["shop"] = types.ModuleType("shop")
    stub.__getattr__ = lambda name: pytest.fail(f"it imported {name}")
    error = read(stored)
    assert (isinstance(error, OSError), error.errno) == (True, 2)
    stored = codec.encode_error(error, "json")
    stub.Base = module.Base
    assert isinstance(read(stored), module.Base)


class Picky(Exception):
    __slots__ = ("amount", "token")

    def __new__(cls, *, amount, token):
        return super().__new__(cls)

    def __init__(self, *, amount, token):
        super().__init__(f"{amount} is too much")
        self.amount, self.token = amount, token


def test_a_class_whose_new_needs_arguments_keeps_the_slots_that_its_message_shows():
    error = copy_of(Picky(amount=5900, token=SECRET))
    assert (type(error), error.amount, str(error)) == (Picky, 5900, "5900 is too much")
    with pytest.raises(AttributeError, match=ADVICE):
        assert error.token == SECRET


class Order(pydantic.BaseModel):
    count: int = pydantic.Field(gt=3)
    sku: str
    note: str = ""

    @pydantic.field_validator("sku", "note")
    def check(cls, value):
        raise ValueError("unknown") if value == "x" else PydanticCustomError("rude", "not {word}", {"word": value})


@pytest.mark.parametrize(
    "original", [raised_by(Order, count=1, sku="x", note="bah"), raised_by(Order.model_validate_json, "[]")]
)
def test_pydantics_error_is_itself(original):
    error = copy_of(original)
    assert (type(error), str(error), error.json()) == (pydantic.ValidationError, str(original), original.json())


def test_pydantics_error_keeps_no_input_that_its_message_does_not_show():
    original = raised_by(Order, count=4, body="x" * 99 + SECRET + "x" * 99)
    error = copy_of(original)
    assert error.errors(include_input=False) == original.errors(include_input=False)
    assert "sku\n  Field required" in str(error)


def requests_error():
    response = requests.Response()
    response.status_code, response._content = 404, SECRET.encode()
    response.request = requests.Request("GET", "http://shop.invalid", {"Authorization": SECRET}).prepare()
    return raised_by(response.raise_for_status)


def httpx_error():
    request = httpx.Request("GET", "http://shop.invalid", headers={"Authorization": SECRET})
    return raised_by(httpx.Response(404, request=request, text=SECRET).raise_for_status)


@pytest.mark.parametrize("original", [requests_error(), httpx_error()], ids=["requests", "httpx"])
def test_an_http_error_keeps_its_status_and_explains_the_rest(original):
    error = copy_of(original)
    assert (type(error), str(error), error.response.status_code) == (type(original), str(original), 404)
    assert bool(error.response) is bool(original.response)
    with pytest.raises(AttributeError, match=f"'json'.*{ADVICE}"):
        error.response.json()
    assert pickle.loads(pickle.dumps(error.response)) == repr(original.response)


def test_urllibs_error_keeps_its_code():
    error = copy_of(urllib.error.HTTPError("http://shop.invalid", 404, "Not Found", {}, io.BytesIO(SECRET.encode())))
    assert (type(error), error.code, error.reason) == (urllib.error.HTTPError, 404, "Not Found")
    with pytest.raises(AttributeError, match=ADVICE):
        error.read()


def test_an_exception_inside_another_keeps_its_class_and_code_and_nothing_unseen():
    cause = psycopg.errors.UniqueViolation("duplicate key\nDETAIL: it's there")
    cause.body, cause.headers = SECRET, {"Cookie": SECRET, f"{SECRET}-key": 1}
    original = sqlalchemy.exc.IntegrityError("INSERT", {}, cause)
    error = copy_of(original)
    assert (type(error.orig), error.orig.sqlstate, error.orig.args) == (type(cause), "23505", cause.args)
    assert str(error) == str(original)
    assert copy_of(urllib.error.URLError(ConnectionRefusedError(111, "refused"))).reason.errno == 111


class Plural(str):
    """As what `ngettext_lazy` gives: empty until it is formatted."""

    def __mod__(self, params):
        return f"under {params['limit']} is 100% wrong"


def test_djangos_validation_error_keeps_its_messages_and_codes():
    short = DjangoValidationError("under %(limit)d", code="short", params={"limit": 8, "value": SECRET})
    error = copy_of(DjangoValidationError({"password": [short, "common"]}))
    assert error.message_dict == {"password": ["under 8", "common"]}
    assert error.error_dict["password"][0].code == "short"
    assert copy_of(DjangoValidationError("bad", code="bad")).messages == ["bad"]
    plural = DjangoValidationError(lazy(Plural, Plural)(), params={"limit": 8})
    assert copy_of(plural).messages == copy_of(DjangoValidationError([plural])).messages == ["under 8 is 100% wrong"]


@pytest.mark.parametrize(
    ("original", "names"),
    [
        (raised_by(json.loads, "{"), ["pos", "msg"]),
        (requests.JSONDecodeError("Expecting value", "{", 1), ["pos", "args"]),
        (raised_by(b"\xff".decode), ["object", "start", "reason"]),
        (raised_by(__import__, "no_such_module"), ["name"]),
        (subprocess.CalledProcessError(2, ["ls", "-l"], b"out", b"err"), ["returncode", "cmd", "stderr"]),
    ],
    ids=lambda it: type(it).__name__,
)
def test_common_errors_keep_their_fields(original, names):
    error = copy_of(original)
    assert (type(error), str(error)) == (type(original), str(original))
    assert [getattr(error, name) for name in names] == [getattr(original, name) for name in names]


def test_one_item_that_cannot_be_stored_does_not_make_text_of_its_container():
    error = copy_of(ClientError({"Code": 404, "File": Path("a")}, "get"))
    assert error.response == {"Code": 404, "File": repr(Path("a"))}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="ExceptionGroup came with Python 3.11")
def test_a_group_of_a_class_in_a_function_keeps_its_members():
    class Several(builtins.BaseExceptionGroup):
        pass

    error = copy_of(Several("two", [KeyError("sku"), requests_error()]))
    assert (isinstance(error, Several), error.exceptions[1].response.status_code) == (True, 404)
    assert isinstance(copy_of(Several("one", [KeyboardInterrupt()])).exceptions[0], KeyboardInterrupt)


def test_encoding_never_fails():
    class Hostile:
        def __getattribute__(self, name):
            raise RuntimeError(name)

    loop = []
    loop += [loop, loop]
    error = ValueError("bad", loop, Hostile(), list(map(Path, "a" * 5000)))
    error.again = error
    assert read(codec.encode_error(error, "json")).args[0] == "bad"


def test_the_first_releases_keys_are_written_and_read_as_they_were():
    record = json.loads(codec.encode_error(requests_error(), "json"))
    released = {key: record[key] for key in ("module", "type", "message", "state", "traceback")}
    error = read(json.dumps(released))
    assert (type(error), type(error.response), error.response) == (requests.HTTPError, str, "<Response [404]>")
    error = read(json.dumps({**released, "module": "elsewhere"}))
    assert (isinstance(error, codec.RemoteError), error.args, vars(error)) == (True, (record["message"],), {})
