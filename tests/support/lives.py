"""A daemon that is killed and started again."""

import json
import os

from tests.support.processes import forked, free_port, get

KILLS = int(os.environ.get("FABWATCH_KILLS", "20"))  # `make crash-test` asks for more.


class Lives:
    """One daemon after another, on one folder and address."""

    def __init__(self, folder, config):
        self.url = f"http://127.0.0.1:{free_port()}"
        self._config = folder / "fabwatch.toml"
        self._config.write_text(f'listen = "{self.url[7:]}"\nstate_dir = "state"\n{config}')

    def start(self, **where):
        self.process = forked("run", "--config", self._config, **where)

    def ready(self):
        assert self.process.is_alive()
        return get(f"{self.url}/readyz")[0] == 200

    def kill(self):
        self.process.kill()
        self.process.join()

    def incidents(self):
        return json.loads(get(f"{self.url}/api/v1/incidents?state=all")[1])["incidents"]
