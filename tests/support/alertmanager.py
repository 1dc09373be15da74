"""The real Alertmanager, with a webhook behind it that stands for the pager."""

import json
import re
import subprocess

from tests.support.processes import PATIENCE, get, need, until
from tests.support.receivers import Service


class Alertmanager:
    """A context manager. Each incident is a group of its own, and so has its own pages."""

    def __init__(self, folder, config=None):
        """Each receiver that `config` names is sent to the pager."""
        self._config = config or {"route": {"receiver": "pager"}, "receivers": [{"name": "pager"}]}
        self._program = need("prometheus-alertmanager", "prometheus-alertmanager")
        self._folder, self._log = folder, folder / "alertmanager.log"

    def __enter__(self):
        self.pager = Service().__enter__()
        timing = {"group_wait": "0s", "group_interval": "200ms", "repeat_interval": "4h"}
        hook = {"webhook_configs": [{"url": self.pager.url}]}
        config = self._config | {
            "route": {"group_by": ["fabric", "key"], **self._config["route"], **timing},
            "receivers": [{"name": each["name"], **hook} for each in self._config["receivers"]],
        }
        (self._folder / "alertmanager.yml").write_text(json.dumps(config))
        argv = [
            self._program,
            "--config.file=alertmanager.yml",
            "--storage.path=alertmanager-data",
            "--web.listen-address=127.0.0.1:0",
            "--cluster.listen-address=",
        ]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(argv, cwd=self._folder, stdout=log, stderr=log)
        try:
            listening = r'Listening on" address=(\S+)'
            address = self.until(lambda: re.search(listening, self._log.read_text()), "its address")
            self.url = f"http://{address[1]}"
            self.until(lambda: get(f"{self.url}/-/ready")[0] == 200, "Alertmanager")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *failure):
        self._process.kill()
        self._process.wait(PATIENCE)
        self.pager.__exit__()

    def until(self, condition, what):
        def check():
            assert self._process.poll() is None, self._log.read_text()
            return condition()

        return until(check, what, self._log.read_text)

    def firing(self):
        return json.loads(get(f"{self.url}/api/v2/alerts")[1])

    def pages(self, status="firing"):
        """The labels of each alert that the pager was told had this status."""
        told = (alert for body in list(self.pager.bodies) for alert in body["alerts"])
        return [alert["labels"] for alert in told if alert["status"] == status]
