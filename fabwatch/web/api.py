"""The list of incidents, for a query string."""

from collections.abc import Mapping

from fabwatch.web.answers import incidents as listing
from fabwatch.web.requests import IncidentsQuery

__all__ = ["listing", "parse_query"]


def parse_query(name: str, parameters: Mapping[str, str]) -> IncidentsQuery:
    return IncidentsQuery.model_validate(parameters)
