"""A host's adapters in a pretend sysfs, for a real daemon to read."""

from pathlib import Path


class Adapters:
    def __init__(self, folder, count):
        self.root, self.downs = Path(folder) / "infiniband", [0] * count
        for device in range(count):
            (self.root / f"mlx5_{device}/ports/1/counters").mkdir(parents=True)
            self._write(device, "phys_state", "5: LinkUp")
            self._write(device, "counters/link_downed", 0)
            self.train(device, 4)

    def config(self, more="", **keys):
        top = "".join(f"{key} = {str(value)!r}\n" for key, value in keys.items())
        source = f'[[collector]]\ntype = "sysfs"\nroot = "{self.root}"\nhost = "gpu01"\n'
        return f'interval = "0.1s"\n{top}{source}{more}'

    def bounce(self, device, times=1):
        self.downs[device] += times
        self._write(device, "counters/link_downed", self.downs[device])

    def train(self, device, lanes):
        self._write(device, "rate", f"{100 * lanes} Gb/sec ({lanes}X NDR)")

    def _write(self, device, name, text):
        path = self.root / f"mlx5_{device}/ports/1" / name
        path.with_suffix(".new").write_text(f"{text}\n")
        path.with_suffix(".new").replace(path)


def notify(server, kind="webhook", more=""):
    return f'[[notify]]\ntype = "{kind}"\nurl = "{server.url}"\n{more}'
