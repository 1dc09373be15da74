"""The schema of `[[rules.override]]`: how it selects links, and which keys it may set."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, NoReturn, TypeVar, get_args, get_origin

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, create_model

from fabwatch.model.settings import Positive, Settings
from fabwatch.model.topology import Medium, Tier

Key = tuple[str, ...]  # A key's path under [rules], such as ("link_down", "after").

# The sections and keys that can differ by link. Code reads these from a `LinkRules`.
# fmt: off
_BY_LINK = {
    "link_down", "flap", "degraded", "ber_drift", "link_errors", "histogram", "optics",
    "technology", "coherent", "rates", "counter", "packet_loss", "congestion", "imbalance",
    "unused_link", "audit", "idle_rail.hold", "idle_rail.least_load", "miswired.disagree_for",
}
# The keys of those sections that are about a job, a source, or all links at once.
_FABRIC_WIDE = {
    "flap.job_fails_within", "ber_drift.fleet_ports", "ber_drift.rare_share",
    "link_errors.assumed_gbps", "rates.window", "rates.peers", "congestion.wait_tick",
    "congestion.tick_uncertainty", "congestion.times_usual", "congestion.times_tail",
    "congestion.most_times_usual", "congestion.diffuse_slowdown",
}
# fmt: on

_Value = TypeVar("_Value")
OneOrMore = Annotated[
    tuple[_Value, ...],
    Field(min_length=1),
    BeforeValidator(lambda x: x if isinstance(x, list | tuple) else [x]),
]


class Selection(Settings):
    """A class of links. A link must match each key that is given, at either of its ends."""

    nodes: OneOrMore[str] | None = None
    rack: OneOrMore[str] | None = None
    tier: OneOrMore[Tier] | None = None
    medium: OneOrMore[Medium] | None = None
    speed_gbps: OneOrMore[Positive] | None = None
    part: OneOrMore[str] | None = None


def differs_by_link(key: Key) -> bool:
    name = ".".join(key[:2])
    return name not in _FABRIC_WIDE and (key[0] in _BY_LINK or name in _BY_LINK)


def leaves(tree: object, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yield each value in nested sections, with its key."""
    if isinstance(tree, Mapping | BaseModel):
        for name, value in dict(tree).items():
            yield from leaves(value, (*key, name))
    else:
        yield key, tree


def optional(model: type[Settings], key: Key = (), base: type[Settings] = Settings) -> Any:
    """Make a section whose keys are all optional, and are checked as those of `model` are."""
    fields: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        own, kind = (*key, name), field.rebuild_annotation()
        if not (differs_by_link(own) or any(x.startswith(f"{'.'.join(own)}.") for x in _BY_LINK)):
            kind = Annotated[Any, BeforeValidator(_refuse)]
        elif get_origin(kind) is dict:
            kind = dict[str, _section(get_args(kind)[1], own[:2])]  # type: ignore[misc]
        elif isinstance(kind, type) and issubclass(kind, Settings):
            kind = _section(kind, own[:1])
        fields[name] = kind, None
    return create_model(f"Optional{model.__name__}", __base__=base, **fields)


@cache
def _section(model: type[Settings], key: Key) -> Any:
    """The type of a section in an override. It is kept as a dict of the keys that were given."""
    given = AfterValidator(lambda x: {name: getattr(x, name) for name in x.model_fields_set})
    return Annotated[optional(model, key), given]


def _refuse(_: object) -> NoReturn:
    raise ValueError("this cannot differ by link, so set it under [rules], for the whole fabric")
