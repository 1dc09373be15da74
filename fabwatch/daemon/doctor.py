"""Checks a config by doing once what the daemon or agent would do, without touching its state."""

import asyncio
import os
import socket
import time
from collections.abc import Iterator, Mapping
from itertools import starmap
from typing import Literal, NamedTuple

import numpy as np

from fabwatch.actuators.base import Actuator
from fabwatch.collectors.detect import detect
from fabwatch.config.schema import Config
from fabwatch.daemon.sources import Sources
from fabwatch.delivery.dispatcher import send_test
from fabwatch.engine.coverage import live_gaps
from fabwatch.engine.engine import Engine
from fabwatch.formats.hostlist import parse_patterns, parse_racks
from fabwatch.model.action_settings import ActionsSettings
from fabwatch.model.batch import MISSING, Batch
from fabwatch.model.snapshot import Snapshot
from fabwatch.model.source_health import SourceHealth, SourceState
from fabwatch.model.wiring import covered
from fabwatch.mqtt.connection import BrokerError, Connection
from fabwatch.mqtt.settings import PublishSettings
from fabwatch.store.folder import default_folder
from fabwatch.util.errors import FabwatchError, SetupError
from fabwatch.util.hostnames import NodeSelector
from fabwatch.util.units import list_some, plural
from fabwatch.web.access import check_access, page_url
from fabwatch_exporters.receivers.base import Receiver

# What each group of detectors needs of a port.
_NEEDS = {
    "downs": ("link_downs", "link_transitions", "up"),
    "errors": ("symbol_errors", "rx_errors", "uncorrected_codewords", "effective_ber"),
    "raw BER": ("corrected_bits", "raw_ber", "fec_bin1"),
    "optics": ("rx_power_dbm",),
    "stalls": ("tx_stall_seconds", "tx_wait_ticks"),
}
_Status = Literal["ok", "note", "failed"]
_STATUSES: dict[SourceState, _Status] = {SourceState.UP: "ok", SourceState.PARTLY_FAILING: "note"}


class Check(NamedTuple):
    name: str
    status: _Status
    detail: str


async def examine(config: Config, notify: bool) -> list[Check]:
    receivers = config.receivers()
    check_access(config.access)
    checks = [Check("config", "ok", f"valid, for fabric {config.fabric}")]
    checks.append(await _broker(config.agent) if config.agent else _state(config))
    if config.agent and any(each.type == "log" for each in config.collector):
        checks.append(_state(config))
    try:
        collectors, choices = (
            (config.collector, []) if config.collector else detect(whole_fabric=not config.agent)
        )
        checks += [Check("collectors", "note", choice) for choice in choices]
        checks += await _sources(config.model_copy(update={"collector": tuple(collectors)}))
    except SetupError as error:
        checks.append(Check("collectors", "failed", str(error)))
    if not (receivers or config.agent):
        checks.append(Check("alerts", "note", "there is no [[notify]], so no alerts will be sent"))
    if notify:
        tests = (_test(config, name, each) for name, (_, each) in receivers.items())
        return checks + await asyncio.gather(*tests)
    return checks + [
        Check(name, "note", "not tried; add --notify to send a test alert") for name in receivers
    ]


async def _broker(settings: PublishSettings) -> Check:
    """Connect to the broker. Publish nothing, or the daemon would take it for an agent's report."""
    try:
        await (await Connection.open(settings)).close()
    except BrokerError as error:
        return Check("agent", "failed", str(error))
    return Check("agent", "ok", "the broker accepted a connection")


def _state(config: Config) -> Check:
    folder = config.state_dir or default_folder()
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return Check("state", "failed", f"{folder} cannot be written; set state_dir")
    if config.agent:
        return Check("state", "ok", f"{folder} will hold the positions in the logs")
    space = os.statvfs(nearest)
    free, budget = space.f_bavail * space.f_frsize / 2**30, config.history.budget / 2**30
    text = f"{folder} has {free:,.1f} GiB free, and history may use {budget:,.1f} GiB"
    return Check("state", "ok" if free > budget else "note", text)


async def _sources(config: Config) -> list[Check]:
    sources = Sources(config, time.time, tuple)
    sources.has_read = True  # So each source's failure is reported, and none is raised.
    for collector in sources.collectors:
        collector.expect_one_sweep()
    try:
        batches, inputs = await sources.sweep(None, quietly=True)
        actuators = await asyncio.gather(*starmap(_actuator, sources.actuators.items()))
    finally:
        await sources.stop()
    checks = list(map(_source, inputs.sources))
    engine = Engine(config.rules, config.interval)
    snapshot, _ = await asyncio.to_thread(engine.step, time.time(), batches, inputs)
    if len(snapshot.wiring):
        checks += _subnets(snapshot, bool(config.agent))
        checks.append(_coverage(snapshot, batches))
        if not config.agent:  # The daemon joins an agent's ports to others, and to the cabling.
            checks += [*_gaps(snapshot), *_jobs(snapshot)]
        checks += [*_unmatched_filters(config, snapshot), *_owners(config, snapshot)]
    if all(each.type == "log" for each in config.collector):
        text = "only logs are read, and a quiet log does not show that a link is healthy"
        checks.append(Check("coverage", "note", text))
    if not config.agent:
        failed = [
            x for x, check in zip(sources.actuators, actuators, strict=True) if check.status != "ok"
        ]
        checks += [*actuators, *_actions(config.actions, sources.actuators, failed)]
    return checks


async def _actuator(name: str, actuator: Actuator) -> Check:
    name = f"actuator {name}"  # A collector often has the same name.
    try:
        async with asyncio.timeout(actuator.timeout):
            return Check(
                name, "ok", f"can {' and '.join(actuator.verbs)}; {await actuator.check()}"
            )
    except TimeoutError:
        return Check(name, "failed", f"no answer in {actuator.timeout:g} s")
    except FabwatchError as error:
        return Check(name, "failed", str(error))
    finally:
        await actuator.close()


def _actions(
    settings: ActionsSettings, actuators: Mapping[str, Actuator], failed: list[str]
) -> Iterator[Check]:
    able = {verb for actuator in actuators.values() for verb in actuator.verbs}
    primary, host = settings.primary, socket.gethostname()
    is_primary = settings.is_primary(host)
    automatic = [verb for verb in settings.automatic if verb in able]
    if actuators and not is_primary:
        yield Check("actions", "note", "this daemon is not the primary, so it changes nothing")
    elif automatic:
        broken = {verb: [x for x in failed if verb in actuators[x].verbs] for verb in automatic}
        if working := " and ".join(verb for verb in automatic if not broken[verb]):
            yield Check("actions", "ok", f"fabwatch will {working} without asking")
        for verb in filter(broken.get, automatic):
            text = f"fabwatch is set to {verb} without asking, but cannot through"
            yield Check("actions", "note", f"{text} {list_some(broken[verb])} until that works")
    elif actuators:
        yield Check("actions", "ok", "nothing is automatic, so each action waits for a person")
    else:
        yield Check("actions", "ok", "there is no [[actuator]], so fabwatch changes nothing")
    for verb in (verb for verb in settings.automatic if verb not in able):
        text = f"no [[actuator]] can {verb}, so that will only be proposed"
        yield Check("actions.automatic", "note", text)
    if not is_primary:
        yield Check("actions.primary", "note", f"only {primary} may act, and this is {host}")
    elif primary:
        yield Check("actions.primary", "ok", f"this host, {host}, is the one that may act")


def _source(health: SourceHealth) -> Check:
    notes = [health.error or health.note or "read", *(each.summary for each in health.warnings)]
    if health.failing and not health.error:
        notes.append(f"{health.failing:,} of {health.targets:,} do not answer")
    return Check(health.name, _STATUSES.get(health.state, "failed"), "; ".join(notes))


def _subnets(snapshot: Snapshot, is_agent: bool) -> Iterator[Check]:
    for subnet in snapshot.subnets:
        if subnet.is_sound is not None:
            yield Check("subnet manager", "ok" if subnet.is_sound else "failed", subnet.summary)
        elif not is_agent:
            yield Check("subnet manager", "note", subnet.summary)
    if links := [snapshot.wiring.link_name(each) for each in snapshot.inactive_links]:
        yield Check("ports", "failed", f"in Init, and carrying no data: {list_some(links, 3)}")


def _coverage(snapshot: Snapshot, batches: list[Batch]) -> Check:
    wiring, shares = snapshot.wiring, []
    ports, unseen = np.count_nonzero(wiring.current), snapshot.unseen_links
    for need, names in _NEEDS.items():
        have: set[str] = set()
        for batch in batches:
            known = [batch.counters[x].raw != MISSING for x in names if x in batch.counters]
            known += [~np.isnan(batch.gauges[x]) for x in names if x in batch.gauges]
            have |= {str(batch.ports[x]) for each in known for x in np.flatnonzero(each).tolist()}
        shares.append(f"{need} on {len(have):,}")
    text = f"of {plural(int(ports), 'port')}, this sweep read {', '.join(shares)}"
    if unseen:
        first = list_some([wiring.link_name(link) for link in unseen[:3]])
        text += f"; a bounce would go unnoticed on {plural(len(unseen), 'link')}, such as {first}"
    return Check("coverage", "note" if unseen else "ok", text)


def _gaps(snapshot: Snapshot) -> Iterator[Check]:
    for gap in live_gaps(snapshot):
        seen = "seen only in part" if gap.get("partly") else "not seen"
        text = f"{seen} on {plural(gap['links'], 'link')}: {gap['reason']}"
        yield Check(gap["kind"], "note", text)


def _jobs(snapshot: Snapshot) -> Iterator[Check]:
    if snapshot.schedule is None:
        text = "no scheduler was read, so costs assume one job on every busy host"
        yield Check("jobs", "note", text)
    elif hosts := snapshot.unmatched_hosts:
        text = f"no known port belongs to {list_some(hosts)}; see the hosts table"
        yield Check("jobs", "note", text)
    else:
        running = sum(run.running for run in snapshot.jobs)
        yield Check("jobs", "ok", f"{running:,} running, with every host matched to its ports")
    if adapters := snapshot.nameless_adapters:
        text = f"the hosts of these adapters are unknown: {list_some(adapters, 3)}"
        yield Check("hosts", "note", text)


def _unmatched_filters(config: Config, snapshot: Snapshot) -> Iterator[Check]:
    """Report filters that match nothing, since a typo there would silently drop alerts."""
    yield from (Check("rules", "note", text) for text in snapshot.rules.unmatched())
    wiring = snapshot.wiring
    racks = {x.rack for x in wiring.nodes if x.rack}
    racks |= {x.rack for x in snapshot.details.values() if x.rack}
    for number, receiver in enumerate(config.notify, 1):
        for key in ("nodes", "exclude_nodes"):
            for name in getattr(receiver, key):
                if not covered(wiring, parse_patterns([name])).any():
                    text = f"no node or port of this sweep matches {name!r}"
                    yield Check(f"notify[{number}].{key}", "note", text)
        for name in receiver.racks:
            if not any(map(NodeSelector(parse_racks([name]), ignore_case=True).matches, racks)):
                yield Check(f"notify[{number}].racks", "note", f"no known rack matches {name!r}")
        for tier in receiver.tiers:
            if all(wiring.tier(link) is not tier for link in wiring.links.tolist()):
                yield Check(f"notify[{number}].tiers", "note", f"no link is in the tier {tier}")


def _owners(config: Config, snapshot: Snapshot) -> Iterator[Check]:
    jobs = snapshot.schedule or ()
    users = sorted({job.user for job in jobs if job.user})
    for number, receiver in enumerate(config.notify, 1):
        if not receiver.tells_owners:
            continue
        name = f"notify[{number}].owners"
        if not users:
            yield Check(name, "note", "no job that was read names its owner")
        elif unknown := [user for user in users if not receiver.owner_address(user)]:
            yield Check(name, "note", f"these owners will not be told: {list_some(unknown)}")
        else:
            yield Check(name, "ok", f"has the address of {plural(len(users), 'owner')} of jobs")


async def _test(config: Config, name: str, receiver: Receiver) -> Check:
    page = page_url(config.external_url, config.listen, bool(config.access.tls_cert))
    try:
        await send_test(receiver, config.fabric, page)
    except FabwatchError as error:
        return Check(name, "failed", str(error))
    return Check(name, "ok", "the receiver accepted a test alert")
