"""The routes that list actions, carry one out and reset the breaker."""

from typing import Literal

from pydantic import Field

from fabwatch.model.actions import ActionJson, ActionRequest, ActionVerb, BreakerJson, OutcomeJson
from fabwatch.model.api import ActionPageJson
from fabwatch.web import answers
from fabwatch.web.requests import AuthorBody, IdQuery, ListQuery, RemarkBody
from fabwatch.web.routing import Context, Json, RouteTable
from fabwatch.web.users import Role

ROUTES = RouteTable()


class ActionsQuery(ListQuery):
    state: Literal["all", "current"] = Field(
        default="all", description="all, or current for those that wait or are in effect"
    )


class ActionBody(RemarkBody):
    """Send it as a dry run first, and then again with the `target` that the answer names."""

    verb: ActionVerb
    target: str = Field(min_length=1, max_length=500, description="A host, or any name of a link.")
    dry_run: bool = Field(default=False, strict=True, description="Only ask the guards.")
    force: bool = Field(
        default=False, strict=True, description="Override those that `can_force`. Needs an admin."
    )


@ROUTES.add("Reads", "GET /api/v1/actions", "Actions and proposals, the latest first")
async def _list(ctx: Context, query: ActionsQuery) -> Json[ActionPageJson]:
    runner = ctx.actions

    def answer() -> ActionPageJson:
        snapshot = ctx.published.snapshot
        if query.state == "all":
            listed, total = runner.page(query.offset, query.limit)
        else:
            current = snapshot.current_actions[::-1]
            listed, total = current[query.rows], len(current)
        return {
            "actions": [each.to_json() for each in listed],
            "breaker": snapshot.breaker.to_json(),
            "actuators": list(runner.actuator_names),
            "automatic": list(runner.settings.automatic),
            **answers.page(snapshot, query, total),
        }

    return await ctx.json(answer, "incident")


@ROUTES.add(
    "Writes",
    "POST /api/v1/actions",
    "Isolate or restore a link, or drain or undrain a host",
    other_statuses={409: "It was refused, or it failed. `error` says why."},
)
async def _request(ctx: Context, body: ActionBody) -> Json[OutcomeJson]:
    if body.force:
        ctx.require(Role.ADMIN, "force")
    by = ctx.author(body.by)
    request = ActionRequest(body.verb, body.target, by, body.comment, body.force, body.dry_run)
    outcome = await ctx.actions.request(request)
    response = await ctx.json(outcome.to_json, "write")
    response.set_status(200 if outcome.error is None else 409)
    return response


@ROUTES.add(
    "Writes", "POST /api/v1/actions/{id:[0-9]{1,15}}/forget", "End an action that cannot be checked"
)
async def _forget(ctx: Context, query: IdQuery, body: AuthorBody) -> Json[ActionJson]:
    ctx.require(Role.ADMIN, "forgetting an action")
    action = await ctx.actions.forget(query.id, ctx.author(body.by))
    return await ctx.json(action.to_json, "write")


@ROUTES.add("Writes", "POST /api/v1/actions/breaker/reset", "Let automatic actions go on")
async def _reset_breaker(ctx: Context, body: AuthorBody) -> Json[BreakerJson]:
    breaker = await ctx.actions.reset_breaker(ctx.author(body.by))
    return await ctx.json(breaker.to_json, "write")
