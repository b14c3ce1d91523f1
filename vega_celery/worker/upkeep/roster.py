"""The roster job: finds out which other apps use the store, and the tasks that this app's live workers know."""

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
        self._heard: set[str] = set()  # the ids of the apps whose messages have arrived here
        self._logged: dict[str, bool] = {}  # by app id: whether the log last said that the id is this app's
        self._next_look = 0.0
        self._peers: list[Peer] = []
        self._peers_at = float("-inf")

    def hear(self, app_id: object) -> None:
        """Notes that a message from the app `app_id` has arrived, which shows that it uses this worker's broker."""
        if isinstance(app_id, str) and app_id not in self._heard and len(self._heard) < _MOST_HEARD:
            self._heard.add(app_id)
            self._next_look = 0.0

    def look_at_apps(self) -> None:
        """Tells the store of this app, and decides again which of the store's app ids count as this app."""
        main, database = self._main, self._main.runtime.database
        if time.monotonic() < self._next_look or (own_id := database.app.id) is None:
            return
        self._next_look = time.monotonic() + main.beat_interval
        task_marks = marks(main.task_names)
        heard = self._heard - {own_id}
        report = partial(apps.report, app_id=own_id, marks=task_marks, hears=heard, lease=database.lease)
        at, known = database.run(report)
        database.app.judge(at, known, database.lease)
        for app_id in set(known) - {own_id}:
            is_own = app_id in database.app.ids
            if self._logged.get(app_id) != is_own:
                self._logged[app_id] = is_own
                verdict = "counts as this app" if is_own else "its tasks are left to its own workers"
                logger.info("The app %s uses this database too, and %s", app_id, verdict)

    def peers(self, max_age: float = 0) -> list[Peer]:
        """This app's other live workers, as read at most `max_age` seconds ago."""
        if time.monotonic() - self._peers_at >= max_age:
            asked_at = time.monotonic()
            found = workers.peers(self._main.runtime.database, self._peers)
            self._peers = [peer for peer in found if peer.id != self._main.id]
            self._peers_at = asked_at
        return self._peers

    def was_ever_tracked(self, name: str) -> bool:
        """Whether a worker or a caller of this app has tracked a task of that name."""
        database = self._main.runtime.database
        _, known = database.run(apps.read)
        return any(marks([name]) & known[app_id].tasks for app_id in database.app.ids & set(known))

    def known_only_to_others(self) -> set[str]:
        """The task names that another live worker of this app knows, and this worker does not."""
        known = {name for peer in self.peers(self._main.tick) for name in peer.tasks or ()}
        return known - set(self._main.task_names)
