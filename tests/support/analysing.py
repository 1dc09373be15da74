"""`fabwatch analyze --json`, without the cost of a process."""

from fabwatch.config.schema import load_config
from fabwatch.offline.analysis import run_analysis
from fabwatch.offline.recording import load_recording


def analyze(*paths, topology=None, jobs=None):
    config = load_config(None)
    steps, inputs, warnings, engine, coverage = load_recording(config, paths, topology, jobs)
    analysis = run_analysis(config.rules, engine, steps.steps(), inputs)
    return analysis.to_json() | analysis.verdict(coverage, warnings) | {"warnings": warnings}


def raised(report, info=False):
    """Each incident's kind and ports."""
    return {
        (each["kind"], *sorted(f"{port['node']}:{port['port']}" for port in each["ports"]))
        for each in report["incidents"]
        if info or each["severity"] != "info"
    }
