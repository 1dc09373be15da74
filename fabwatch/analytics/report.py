"""Builds a daemon's report on a period, from its database and its latest snapshot."""

import json
from collections.abc import Sequence
from typing import Annotated

from pydantic import AfterValidator

from fabwatch.model.actions import Action
from fabwatch.model.cost import Price
from fabwatch.model.incident import IncidentJson
from fabwatch.model.period import ReportJson
from fabwatch.report.period import Past, period_report
from fabwatch.report.repair_times import ENTRY_TYPES
from fabwatch.report.totals import Totals, check_row
from fabwatch.store.database import Reader
from fabwatch.store.records import Document, IncidentDocument

_TotalsRow = Annotated[Document, AfterValidator(check_row)]

_MAX_INCIDENTS = 20
_INCIDENTS = "SELECT json FROM incidents WHERE began_at < ? AND (at >= ? OR NOT resolved)"
_LOG = """
SELECT incident, at, type FROM events WHERE incident IN (SELECT value FROM json_each(?))
AND +type IN (SELECT value FROM json_each(?)) ORDER BY id"""
# Each link's first unexplained bounce, with the count of them all.
_BOUNCES = """
SELECT min(at), json_set(json, '$.times', sum(json_extract(json, '$.times'))) FROM link_events
WHERE at BETWEEN ? AND ?
AND CASE WHEN json_valid(json) THEN NOT json_extract(json, '$.explained') END
GROUP BY link ORDER BY 1"""


def totals(database: Reader, latest: Sequence[Document]) -> Totals:
    """Read every row, since the last one before a period may be from long before it."""
    return Totals([*database.records(_TotalsRow, "SELECT json FROM totals ORDER BY at"), *latest])


def report(
    database: Reader,
    start: float,
    end: float,
    fabric: str,
    latest_totals: Sequence[Document] = (),
    live: Sequence[IncidentJson] = (),
    actions: Sequence[Action] = (),
    price: Price | None = None,
    warnings: Sequence[str] = (),
) -> ReportJson:
    """Build a period's report.

    `latest_totals` and `live` are the snapshot's, which is some minutes ahead of the store.
    """
    stored = database.records(IncidentDocument, f"{_INCIDENTS} ORDER BY id", end, 2 * start - end)
    incidents = {each["id"]: each for each in (*stored, *live)}
    log = database.rows(_LOG, json.dumps([*incidents]), json.dumps(ENTRY_TYPES))
    bounces = [each for _, each in database.decoded_rows(Document, _BOUNCES, start, end)]
    known = totals(database, latest_totals), [*incidents.values()], bounces
    past = Past(fabric, *known, price, warnings, log=log, actions=actions)
    return period_report(past, start, end, _MAX_INCIDENTS)
