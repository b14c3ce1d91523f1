"""PostgreSQL and Redis, started from the installed programs on free loopback ports."""

import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psutil
import psycopg
import redis
from sqlalchemy import make_url

from tests.support.waits import until


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def program(name):
    """Debian keeps PostgreSQL's programs, and those in sbin, off the PATH."""
    folders = [os.environ["PATH"], "/usr/sbin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)]
    return shutil.which(name, path=os.pathsep.join(folders))


class Server:
    """A child process with a folder and a port, which it keeps across restarts."""

    user = None

    def __init__(self):
        self.port, self.process = free_port(), None
        self.folder = Path(tempfile.mkdtemp(prefix=f"vega-{type(self).__name__.lower()}-"))
        if self.user:
            shutil.chown(self.folder, self.user)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log, user=self.user, cwd=self.folder)

        def is_up():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            return self.answers()

        until(is_up, f"{type(self).__name__} to start")
        return self

    def stop(self, how=signal.SIGKILL):
        if self.process is not None and self.process.poll() is None:
            children = psutil.Process(self.process.pid).children()
            self.process.send_signal(how)
            self.process.wait()
            psutil.wait_procs(children, timeout=10)

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)


class Redis(Server):
    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def command(self):
        return [program("redis-server"), "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]

    def client(self):
        return redis.Redis("127.0.0.1", self.port, retry=None)

    def answers(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0


class Databases:
    """Makes and drops databases on the PostgreSQL server at `url`."""

    def __init__(self, url):
        self.url = url

    def execute(self, statement, *parameters):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description else None

    def create(self):
        name = f"vega_{uuid.uuid4().hex}"
        self.execute(f"CREATE DATABASE {name}")
        return make_url(self.url).set(database=name).render_as_string(hide_password=False)

    def drop(self, url):
        self.execute(f"DROP DATABASE {make_url(url).database} WITH (FORCE)")


class Postgres(Server, Databases):
    # PostgreSQL refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None

    def __init__(self, durable=False, **settings):
        Server.__init__(self)
        Databases.__init__(self, f"postgresql://vega@127.0.0.1:{self.port}/postgres")
        self._settings = {"listen_addresses": "127.0.0.1", "unix_socket_directories": "", "port": self.port}
        self._settings |= {"max_connections": 300, **({} if durable else {"fsync": "off"}), **settings}
        initdb = [program("initdb"), "-D", "data", "-U", "vega", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync"]
        subprocess.run(initdb, user=self.user, cwd=self.folder, check=True, capture_output=True)

    def command(self):
        return [program("postgres"), "-D", "data", *(f"--{name}={value}" for name, value in self._settings.items())]

    def answers(self):
        try:
            return bool(self.execute("SELECT 1"))
        except psycopg.OperationalError:
            return False

    def stop(self, how=signal.SIGQUIT):
        """By default as in a crash: there is no checkpoint, and the next start recovers from the log."""
        super().stop(how)

    def require_passwords(self):
        """Of every user but the owner. Call before `start`."""
        rules = ["host all vega 127.0.0.1/32 trust", "host replication vega 127.0.0.1/32 trust"]
        (self.folder / "data" / "pg_hba.conf").write_text("\n".join([*rules, "host all all 127.0.0.1/32 md5\n"]))
        return self


class Standby(Postgres):
    """A hot standby that streams from `primary`."""

    def __init__(self, primary):
        Server.__init__(self)
        Databases.__init__(self, f"postgresql://vega@127.0.0.1:{self.port}/postgres")
        self._primary, self._settings = primary, {**primary._settings, "port": self.port}
        copy = [program("pg_basebackup"), "-d", primary.url, "-D", "data", "-R", "--checkpoint=fast", "--no-sync"]
        subprocess.run(copy, user=self.user, cwd=self.folder, check=True, capture_output=True)

    def catch_up(self):
        # A commit writes out the log, and with it what open transactions have done so far.
        self._primary.execute("SELECT pg_logical_emit_message(true, 'flush', '')")
        [(position,)] = self._primary.execute("SELECT pg_current_wal_lsn()::text")
        until(lambda: self.execute("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", position)[0][0], "the standby")
