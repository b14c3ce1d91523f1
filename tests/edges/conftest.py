import pytest
from celery import signals

from tests.edges import bakery


@pytest.fixture
def log():
    """What the bakery's tasks did. Nothing may have reached its broker."""
    published = []

    def on_publish(sender, **_):
        published.append(sender)

    bakery.log.clear()
    signals.before_task_publish.connect(on_publish)
    yield bakery.log
    signals.before_task_publish.disconnect(on_publish)
    assert published == []
