"""A Django project whose only driver is psycopg2."""

from contextlib import closing

from tests.django.projects import Project, on_postgres
from tests.support import servers


def test_the_store_uses_djangos_driver(tmp_path, databases):
    url = databases.create()
    try:
        with closing(servers.Redis()) as redis:
            project = Project(tmp_path, on_postgres(url), hidden=["psycopg"], CELERY_BROKER_URL=redis.start().url)
            project.manage("migrate")
            with project.worker():
                project.scenario("commit")
                project.scenario("savepoints")
                project.scenario("woken")
                project.scenario("narrow_join")
            assert "psycopg2" in project.manage("vega", "check")
    finally:
        databases.drop(url)
