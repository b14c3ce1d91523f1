"""The same workflows on plain Celery and under `vega_track = ["*"]`. Only what the docs list may differ."""

import json
import pkgutil
from pathlib import Path
from unittest.mock import ANY

import celery
import pytest
from celery import Task, contrib
from celery.app.task import Context
from celery.result import AsyncResult, GroupResult

from tests.adoption import observing, surface, workflows
from tests.adoption.apps import site_with_backend
from vega_celery import Vega

EXPIRED = "TaskRevokedError('expired')"
CANCELLED = "TaskRevokedError('task <id> was cancelled (abort)')"
NOT_DELIVERED = {"a backend": (["REVOKED", EXPIRED], None), "a calls": ([["task_revoked", True]], None)}
PENDING, FIVE, SIX = ["PENDING", None], ["SUCCESS", 5], ["SUCCESS", 6]
ENDS_WITH_NONE = {"outcome": ("never ready", ["returns", None])}

# By the row of the docs' table, then by workflow: what plain Celery shows, and what tracking does.
MEANT = {
    "`Ignore`": {"Ignore": ENDS_WITH_NONE},
    "`ignore_result`": {
        "ignore_result": ENDS_WITH_NONE,
        "ignore_result at the call": ENDS_WITH_NONE,
        "errors kept under ignore_result": {"outcome": (["returns", None], ["raises", "OutOfStock('unheard')"])},
    },
    "A revoked or expired step": {
        "expired at the call": {
            **NOT_DELIVERED,
            "backend": ([["REVOKED", EXPIRED]], [["REVOKED", CANCELLED]]),
            "outcome": (["raises", EXPIRED], ["raises", "TaskCancelled('abort', '<id>', '<id>')"]),
        },
        "expired in a chain": {
            **NOT_DELIVERED,
            "backend": ([["REVOKED", EXPIRED], PENDING], [["REVOKED", CANCELLED]] * 2),
            "outcome": ("never ready", ["raises", ANY]),
        },
    },
    "`self.replace()`": {
        "replace twice": {"a lineage": (["<r>", "<r>"], ["<q>", "<r>"])},
        "replace with a chord": {"t group": ([False], [True])},
        "replace in a chord": {"b group": ([True], [False])},
        "replace with a link": {"children": (1, 0)},
        "replace with a failure": {
            "e calls": tuple(
                [["errback", "<r>", "OutOfStock('no more', 3)", ANY, {"tag": f"replace with a failure:{whose}"}]]
                for whose in "ar"
            ),
        },
        "replace under ignore_result": {"r backend": (FIVE, PENDING), "backend": ([FIVE, SIX], [PENDING, SIX])},
        "replace with ignore_result": {
            "r backend": (PENDING, FIVE),
            "a backend": (PENDING, FIVE),
            "backend": ([PENDING, SIX], [FIVE, SIX]),
        },
    },
    "`Retry` raised by hand": {
        "Retry raised by hand": {
            "outcome": ("never ready", ["returns", 1]),
            "backend": ([["RETRY", ANY]], [["SUCCESS", 1]]),
            **dict.fromkeys(("a backend", "a calls", "a lineage", "a group"), ANY),
        },
    },
}
if celery.VERSION < (5, 7):  # which leaves a rejected task PENDING
    MEANT["`Reject`"] = {"Reject": {"outcome": ("never ready", ["raises", "reject requeue=False: not for us"])}}


def tracked_app(conf):
    app = workflows.plain_app(conf)
    app.conf.vega_track = ["*"]
    Vega(app)
    return app


@pytest.fixture(scope="module")
def plain(request, tmp_path_factory):
    with site_with_backend(request, tmp_path_factory.mktemp("plain")) as site:
        return observing.observe(site, workflows.plain_app)


@pytest.fixture(scope="module")
def tracked(request, tmp_path_factory):
    with site_with_backend(request, tmp_path_factory.mktemp("tracked")) as site:
        seen = observing.observe(site, tracked_app)
        assert site.vega.check() == []
        assert len(site.vega.find(limit=None)) > len(seen.workflows)
        return seen


def differing(plain, tracked):
    both = {key: (plain.get(key), tracked.get(key)) for key in sorted({*plain, *tracked})}
    return {key: pair for key, pair in both.items() if pair[0] != pair[1]}


@pytest.mark.parametrize("name", workflows.WORKFLOWS)
def test_tracking_changes_only_what_is_meant(plain, tracked, name):
    differences = differing(plain.workflows[name], tracked.workflows[name])
    meant = next((listed[name] for listed in MEANT.values() if name in listed), {})
    assert differences == meant, json.dumps(differences)


DETAILS = [
    *("before_task_publish", "after_task_publish"),
    *(f"request.{name}" for name in surface.REQUEST),
    *(f"Task.{name}" for name in surface.SETTINGS),
    *(f"AsyncResult.{name}" for name in surface.RESULT),
    *(f"GroupResult.{name}" for name in surface.GROUP_RESULT),
]

# A replacement has its own id, and the canvas stays with the replaced task.
OF_THE_REPLACED = {"id", "correlation_id", "parent_id", "properties", "as_execution_options"}
OF_THE_REPLACED |= {"group", "group_index", "callbacks", "errbacks", "chain", "chord"}


# By the row of the docs' table: the names that differ, and where.
MEANT_NAMES = {
    "`argsrepr` and `kwargsrepr`": (
        {"before_task_publish", "request.properties", "request.argsrepr", "request.kwargsrepr"},
        {"message options:a"},
    ),
    "A task that has not ended": (
        {f"AsyncResult.{name}" for name in ("name", "retries", "queue", "exists")},
        {"never taken:", "during a retry:"},
    ),
    "`forget()`": ({"AsyncResult.forget"}, {"during a retry:"}),
    "`Reject`": ({"AsyncResult.traceback"}, {"Reject:"}),
    "`self.replace()`": (
        {"request.replaced_task_nesting", "request.argsrepr"},
        {"replace in a chain:a", "replace in a chain:b"},
    ),
}


def follows_from_a_meant_difference(name, place):
    workflow = place.split(":")[0]
    if workflow == "retry from on_failure" and name.startswith("AsyncResult."):
        return True  # Celery's own result keeps whichever of the two ends it hears of first
    if any(name in names and place in places for names, places in MEANT_NAMES.values()):
        return True
    if workflow.startswith("replace") and "ignore_result" not in workflow:
        return name not in {f"request.{it}" for it in surface.REQUEST if it not in OF_THE_REPLACED}
    return any(workflow in listed for listed in MEANT.values())


@pytest.mark.parametrize("name", DETAILS)
def test_a_name_of_celerys_shows_the_same_in_every_workflow(plain, tracked, name):
    assert plain.details[name]
    differences = differing(plain.details[name], tracked.details[name])
    unmeant = {it: pair for it, pair in differences.items() if not follows_from_a_meant_difference(name, it)}
    assert not unmeant, json.dumps(unmeant)


PUBLIC = {
    **{it.__name__: dir(it) for it in (Task, Context, AsyncResult, GroupResult)},
    "contrib": [module.name for module in pkgutil.iter_modules(contrib.__path__)],
}


@pytest.mark.parametrize("owner", PUBLIC)
def test_every_public_name_is_compared_or_set_aside_with_a_reason(owner):
    compared, set_aside = surface.COMPARED[owner], set(surface.NOT_APPLICABLE[owner])
    assert {name for name in PUBLIC[owner] if not name.startswith("_")} - compared - set_aside == set()
    assert compared & set_aside == set()


def test_every_method_names_a_workflow_that_exists():
    assert set(surface.METHODS.values()) - set(workflows.WORKFLOWS) == set()


def test_the_comparison_sees_requests_publishes_and_results(plain):
    assert plain.details["request.eta"]["eta and expires:a"] == [workflows.LONG_AGO.isoformat()]
    assert plain.details["request.replaced_task_nesting"]["replace twice:a"] == [2]
    assert len(plain.details["after_task_publish"]["retry:a"]) == 3
    assert plain.details["AsyncResult.info"]["during a retry:"] == "OutOfStock('not yet')"
    assert plain.details["GroupResult.join"]["group:"] == [1, 2]


def test_the_comparison_sees_hooks_signals_and_the_backend(plain):
    calls = ["task_prerun", "before_start", "on_success", "task_success", "after_return", "task_postrun"]
    assert [call[0] for call in plain.workflows["chain"]["b calls"]] == calls
    assert plain.workflows["chain"]["backend"] == [["SUCCESS", 3], ["SUCCESS", 6], ["SUCCESS", [6, "x"]]]


def test_no_workflow_fails_alike_on_both_by_a_mistake_of_its_own(plain):
    intended = ("OutOfStock", "TaskRevokedError", "EncodeError", "not for us")
    errors = {name: seen["outcome"][1] for name, seen in plain.workflows.items() if seen["outcome"][0] == "raises"}
    assert {name: error for name, error in errors.items() if not any(it in error for it in intended)} == {}


def test_the_docs_list_every_meant_difference():
    page = (Path(__file__).parents[2] / "docs" / "adopting.md").read_text()
    assert [row for row in (*MEANT, *MEANT_NAMES) if f"\n| {row} |" not in page] == []
