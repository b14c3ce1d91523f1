"""A listener for Celery's task events."""

from contextlib import contextmanager, suppress

from celery.events.state import State

from tests.support import until


class Monitor:
    """Keeps Celery's events as Flower does."""

    def __init__(self, connection):
        self.connection, self.state, self.events = connection, State(), []

    def hear(self, event):
        self.events.append(event)
        self.state.event(event)

    def shows(self, handle, state):
        def look():
            with suppress(TimeoutError):
                while True:
                    self.connection.drain_events(timeout=0.02)
            return (found := self.state.tasks.get(handle.id)) and found.state == state and found

        return until(look, lambda: f"{state} among {[it['type'] for it in self.events if it['uuid'] == handle.id]}")


@contextmanager
def monitoring(app):
    with app.connection_for_read() as connection:
        monitor = Monitor(connection)
        receiver = app.events.Receiver(connection, handlers={"*": monitor.hear}, routing_key="task.#")
        with receiver.consumer_context(wakeup=False) as (monitor.connection, _, _):
            with suppress(TimeoutError):
                monitor.connection.drain_events(timeout=0.02)  # subscribes
            yield monitor
