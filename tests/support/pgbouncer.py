"""PgBouncer at its least forgiving: transaction mode, one server connection, and no statement tracking."""

import re
import subprocess

import psycopg
from sqlalchemy import make_url

from tests.support.servers import Postgres, Server, program


class PgBouncer(Server):
    user = Postgres.user  # it refuses root too

    def __init__(self, database_url, size=1):
        super().__init__()
        target = make_url(database_url)
        self.url = f"postgresql://{target.username}@127.0.0.1:{self.port}/pooled"
        server = {"host": target.host, "port": target.port, "dbname": target.database}
        server |= {"user": target.username, "password": target.password}
        settings = {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": "", "auth_type": "any"}
        settings |= {"pool_mode": "transaction", "default_pool_size": size}
        if _version() >= (1, 21):
            settings["max_prepared_statements"] = 0
        lines = ["[databases]", "pooled = " + " ".join(f"{name}={value}" for name, value in server.items() if value)]
        lines += ["[pgbouncer]", *(f"{name} = {value}" for name, value in settings.items())]
        (self.folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")

    def command(self):
        return [program("pgbouncer"), "pgbouncer.ini"]

    def answers(self):
        try:
            with psycopg.connect(self.url, autocommit=True) as connection:
                return bool(connection.execute("SELECT 1").fetchall())
        except psycopg.OperationalError:
            return False


def _version():
    said = subprocess.run([program("pgbouncer"), "--version"], capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", said).groups()))
