"""`fabwatch analyze --json`, without the cost of a process."""

from fabwatch.config.schema import load_config
from fabwatch.offline.recording import load_recording
from fabwatch.offline.report import analyze_recording


def analyze(*paths, topology=None, jobs=None):
    config = load_config(None)
    recording = load_recording(config, paths, topology, jobs)
    report, _ = analyze_recording(config, recording, recording.replay.steps())
    return report | {"warnings": recording.warnings}


def raised(report, info=False):
    """Each incident's kind and ports."""
    return {
        (each["kind"], *sorted(f"{port['node']}:{port['port']}" for port in each["ports"]))
        for each in report["incidents"]
        if info or each["severity"] != "info"
    }
