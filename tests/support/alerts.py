"""Alerts of real incidents, and a way to hand them straight to a receiver."""

import asyncio
import copy
import itertools
from functools import cache
from pathlib import Path

import aiohttp

from fabwatch.config.schema import Config
from fabwatch.formats.settings_file import validate
from fabwatch.model.alert import Alert, AlertType
from tests.support.rig import HALF, START, Rig, job

PAGE = "https://fabwatch.example.org/"
ROUTING_KEY = "secret0routing0key".ljust(32, "0")

_numbers = itertools.count(1)


def alert(incident=None, type="opened", fabric="east", **more):
    more.setdefault("url", f"{PAGE}#incident-{incident['id']}" if incident else PAGE)
    return Alert(f"event-{next(_numbers)}", AlertType(type), START, fabric, incident, **more)


@cache
def _life():
    rig = Rig(jobs=(job(),)).step()
    for _ in range(2):
        rig.bounce("l0:1")
        rig.step()
    rig.minutes(15, lambda: rig.bounce("l0:1"))
    return [event.incident for event in rig.minutes(330).events]


def life():
    """A flapping link's incident as a warning, as critical and as resolved."""
    _, warning, critical, resolved = (each.to_json() for each in _life())
    return warning, critical, resolved


@cache
def _slow_link():
    rig = Rig(jobs=(job(),)).step()
    rig.set_link("l0:1", **HALF)
    return rig.minutes(10).incident.to_json()


def slow_link(**changes):
    return copy.deepcopy(_slow_link()) | changes


def settings(type, folder=Path(), **keys):
    if type == "pagerduty" and not any(key.startswith("routing_key") for key in keys):
        keys["routing_key"] = ROUTING_KEY
    return validate(Config, {"notify": [{"type": type, **keys}]}, folder).notify[0]


def receiver(type, url, **keys):
    return settings(type, url=url, **keys).build()


def send(receiver, *alerts):
    async def sending():
        async with aiohttp.ClientSession() as session:
            await receiver.send(session, alerts)

    asyncio.run(sending())
