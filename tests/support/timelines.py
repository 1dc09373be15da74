"""An incident that several people acknowledge, and that resolves and reopens."""

from contextlib import contextmanager

from fabwatch.model.controls import Command, Remark
from tests.support.rig import HALF, Rig
from tests.support.stage import Stage

NOTE = "DO NOT reseat <img src=x>"
LINK = "h1:mlx5_0"


class LoggedRig(Rig):
    """A rig that keeps each step's snapshot and events, so that a test can store them."""

    def __init__(self, **options):
        super().__init__(**options)
        self.history = []

    def step(self, count=1, each=None):
        for _ in range(count):
            first = len(self.events)
            super().step(each=each)
            self.history.append((self.snapshot, self.events[first:]))
        return self

    def acknowledge(self, by, comment):
        self.inputs["commands"] = (Command("ack", 1, Remark(self.now, by, comment)),)
        return self.step()

    def until(self, is_open):
        for _ in range(100):
            if bool(self.step().snapshot.incidents) == is_open:
                return self
        raise AssertionError("the incident did not change")


def reopened_rig():
    """It is acknowledged after 10 and 21 minutes, and again 4 minutes after it reopens."""
    rig = LoggedRig(interval=60).step(2)
    rig.set_link(LINK, **HALF)
    rig.until(True).step(10).acknowledge("ana", NOTE).step(10).acknowledge("bo", "on my way")
    rig.set_link(LINK, lanes=4, speed_gbps=400)
    rig.until(False).step(5)
    rig.set_link(LINK, **HALF)
    return rig.until(True).step(4).acknowledge("cy", "back again")


@contextmanager
def reopened(folder):
    rig = reopened_rig()
    with Stage(folder, rig.snapshot) as stage:
        for step in rig.history:
            stage.store(*step)
        yield stage
