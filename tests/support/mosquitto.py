"""A real Mosquitto on loopback."""

import asyncio
import getpass
import socket
import subprocess
from contextlib import asynccontextmanager

import pytest

from fabwatch.mqtt.connection import Connection
from fabwatch.mqtt.settings import BrokerSettings
from tests.support.processes import PATIENCE, free_port, need, until

PASSWORD = "correct horse"


class Mosquitto:
    """If `secure`, it wants TLS, a client certificate and a password."""

    def __init__(self, folder, secure=False):
        self._folder, self._port = folder, free_port()
        self.keys = {"url": f"{'mqtts' if secure else 'mqtt'}://127.0.0.1:{self._port}"}
        lines = [
            f"user {getpass.getuser()}",
            "max_queued_messages 50000",
            f"listener {self._port} 127.0.0.1",
            *(self._lock() if secure else ["allow_anonymous true"]),
        ]
        (folder / "mosquitto.conf").write_text("\n".join(lines) + "\n")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *failure):
        self.kill()

    @property
    def toml(self):
        return "".join(f'{key} = "{value}"\n' for key, value in self.keys.items())

    def start(self):
        log = self._folder / "mosquitto.log"
        argv = [need("mosquitto", "mosquitto"), "-c", self._folder / "mosquitto.conf"]
        with log.open("w") as out:
            self.process = subprocess.Popen(argv, stdout=out, stderr=out)
        until(self._listens, "the broker", log.read_text)

    def kill(self):
        self.process.kill()
        self.process.wait()

    @asynccontextmanager
    async def overheard(self, topic="#"):
        """Gives a list that fills with each message's topic and payload."""
        heard, subscribed = [], asyncio.Event()
        connection = await Connection.open(BrokerSettings(**self.keys))
        listening = asyncio.create_task(
            connection.listen([topic], subscribed.set, lambda *message: heard.append(message))
        )
        try:
            await asyncio.wait_for(subscribed.wait(), PATIENCE)
            yield heard
        finally:
            listening.cancel()
            await connection.close()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def _lock(self):
        folder = self._folder
        for name in ("broker", "client"):
            request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj"
            names = f"/CN={name} -addext subjectAltName=IP:127.0.0.1"
            files = f"-keyout {name}.key -out {name}.pem"
            argv = [need("openssl", "openssl"), *f"{request} {names} {files}".split()]
            subprocess.run(argv, check=True, capture_output=True, cwd=folder)
        argv = [need("mosquitto_passwd", "mosquitto"), "-b", "-c", "users", "fabwatch", PASSWORD]
        subprocess.run(argv, check=True, cwd=folder)
        (folder / "password").write_text(f"{PASSWORD}\n")
        self.keys |= {
            "username": "fabwatch",
            "password_file": folder / "password",
            "ca_file": folder / "broker.pem",
            "cert_file": folder / "client.pem",
            "key_file": folder / "client.key",
        }
        return [
            f"certfile {folder}/broker.pem",
            f"keyfile {folder}/broker.key",
            f"cafile {folder}/client.pem",
            "require_certificate true",
            f"password_file {folder}/users",
        ]


@pytest.fixture(name="broker")
def open_mosquitto(tmp_path):
    with Mosquitto(tmp_path) as started:
        yield started


@pytest.fixture(name="secure_broker")
def secure_mosquitto(tmp_path):
    with Mosquitto(tmp_path, secure=True) as started:
        yield started


async def eventually(condition):
    """`until`, for tests whose event loop must keep running."""
    async with asyncio.timeout(PATIENCE):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return result
