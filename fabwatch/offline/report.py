"""Analyses a recording, and builds what `fabwatch analyze --json` prints."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import cast

from fabwatch.config.fabric import FabricConfig
from fabwatch.engine.engine import Engine
from fabwatch.model.batch import Batch
from fabwatch.model.snapshot import Snapshot
from fabwatch.offline.analysis import Analysis, AnalysisJson, run_analysis
from fabwatch.offline.recording import Recording
from fabwatch.offline.replay import Steps
from fabwatch.offline.verdict import UNJUDGED


def analyze_recording(
    config: FabricConfig,
    recording: Recording,
    steps: Iterable[tuple[float, list[Batch]]],
    each_step: Callable[[Snapshot], None] = lambda snapshot: None,
) -> tuple[AnalysisJson, Analysis]:
    """Analyse a recording.

    `steps` are the recording's own, which the caller may wrap to show progress.
    """
    _, inputs, warnings, engine, coverage, logs = recording
    analysis = run_analysis(config.rules, engine, steps, inputs, each_step)
    if check := engine.routing.check:
        gaps = (f"some routes were {UNJUDGED}: {gap}" for gap in check.gaps)
        warnings = [*warnings, *gaps, *check.notes]
    more = () if logs and logs.are_alone else analysis.warnings()
    verdict = analysis.verdict(coverage, warnings)
    report = cast(AnalysisJson, {**analysis.to_json(), "warnings": [*warnings, *more], **verdict})
    if not logs:
        return report, analysis
    from fabwatch.offline.logs.report import with_logs  # A trace alone needs no reader of logs.

    def run_apart(own: Steps) -> Analysis:
        fresh = Engine(config.rules, own.interval, config.fabric)
        return run_analysis(config.rules, fresh, own.steps(), replace(inputs, jobs=None, paces=()))

    return with_logs(report, logs, analysis, run_apart), analysis
