"""A pytest plugin for `gpu_report`. It logs each test's state to a file, so a crash loses only one test."""

import json
import os
from pathlib import Path

import pytest

JOURNAL_VARIABLE = "GPU_REPORT_JOURNAL"
# A test is logged with these outcomes before it finishes, so they remain only if it never does.
PENDING, RUNNING = "not run", "crashed or timed out"


def read_journal(path):
    """Return the latest entry of each test, by node ID."""
    lines = Path(path).read_text().split("\n")[:-1]  # drops a partially written last line
    return {entry["id"]: entry for entry in map(json.loads, lines)}


def _append_entries(*entries):
    with open(os.environ[JOURNAL_VARIABLE], "a") as journal:
        for entry in entries:
            print(json.dumps(entry), file=journal, flush=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Drop the tests already started. Run the GPU targets first, and their slow CPU baselines last."""
    entries = read_journal(os.environ[JOURNAL_VARIABLE])
    started = {node_id for node_id, entry in entries.items() if entry["outcome"] != PENDING}
    items[:] = [
        item for item in items if item.nodeid not in started and "skip_on_gpu" not in item.fixturenames
    ]
    items.sort(key=lambda item: ("CPU-backend" in item.name, "targets" not in item.path.name))
    _append_entries(
        *({"id": item.nodeid, "outcome": PENDING} for item in items if item.nodeid not in entries)
    )


def pytest_collectreport(report):
    if report.failed:
        _append_entries({"id": report.nodeid, "outcome": "failed", "remark": _get_error_line(report)})


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    _append_entries({"id": item.nodeid, "outcome": RUNNING})


def _get_error_line(report):
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash or isinstance(report.longrepr, tuple):
        return (crash.message if crash else report.longrepr[2]).partition("\n")[0]
    return report.longreprtext.strip().rpartition("\n")[2]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call" or not report.passed:
        entry = {"id": item.nodeid, "outcome": report.outcome}
        if result := dict(item.user_properties).get("result"):
            entry |= result.to_json() | {"is_peer": result.is_baseline, "is_installed": result.is_installed}
        entry["remark"] = entry.get("remark") or ("" if report.passed else _get_error_line(report))
        _append_entries(entry)
    return report
