"""The other apps in the store, and the tasks that the live workers of this one know."""

import logging
import time
from functools import partial

from vega_celery.lifecycle.apps import marks
from vega_celery.store import apps, workers
from vega_celery.store.workers import Peer
from vega_celery.worker.main_process import MainProcess

logger = logging.getLogger("vega_celery")

_MOST_HEARD = 1000


class Roster:
    def __init__(self, main: MainProcess) -> None:
        self._main = main
        self._heard: set[str] = set()
        self._logged: dict[str, bool] = {}  # by id: whether it was found to be this app's
        self._next_look = 0.0
        self._peers: list[Peer] = []
        self._peers_at = float("-inf")

    def hear(self, app_id: object) -> None:
        """A message that this app published has arrived, so it has this worker's broker."""
        if isinstance(app_id, str) and app_id not in self._heard and len(self._heard) < _MOST_HEARD:
            self._heard.add(app_id)
            self._next_look = 0.0

    def look_at_apps(self) -> None:
        main, database = self._main, self._main.runtime.database
        if time.monotonic() < self._next_look or (own_id := database.app.id) is None:
            return
        self._next_look = time.monotonic() + main.beat_interval
        tasks, heard = marks(main.task_names), self._heard - {own_id}
        report = partial(apps.report, app_id=own_id, marks=tasks, hears=heard, lease=database.lease)
        at, known = database.run(report)
        database.app.judge(at, known, database.lease)
        for app_id in set(known) - {own_id}:
            if self._logged.get(app_id) != (is_own := app_id in database.app.ids):
                self._logged[app_id] = is_own
                verdict = "counts as this app" if is_own else "its tasks are left to its own workers"
                logger.info("The app %s uses this database too, and %s", app_id, verdict)

    def peers(self, max_age: float = 0) -> list[Peer]:
        """This app's other live workers."""
        if time.monotonic() - self._peers_at >= max_age:
            asked_at, found = time.monotonic(), workers.peers(self._main.runtime.database, self._peers)
            self._peers, self._peers_at = [it for it in found if it.id != self._main.id], asked_at
        return self._peers

    def known_only_to_others(self) -> set[str]:
        known = {name for peer in self.peers(self._main.tick) for name in peer.tasks or ()}
        return known - set(self._main.task_names)
