"""Runs the CUDA tests and the GPU benchmarks within a time limit, and writes report.md and report.json.

It needs importable dependencies, but no network and no installation of gpuclust.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench.gpu_journal import JOURNAL_VARIABLE, PENDING, RUNNING, read_journal
from bench.tables import render_tables
from gpuclust._benchmark.results import JSON_FIELDS, Result

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
DEFAULT_TIMEOUT_SECONDS = 465  # so that the report is written within 8 minutes
DIAGNOSTICS_DEADLINE_FRACTION, TESTS_DEADLINE_FRACTION = 0.12, 0.42  # of the timeout, from the start
TEST_TIMEOUT_SECONDS = 90  # for one test, including kernel compilation
MAX_WORKERS = 12
NO_TESTS = "no tests ran"
DIAGNOSTICS_SCRIPT = """
from gpuclust._diagnostics import run_diagnostics
for result in run_diagnostics(): print(*result, sep="\\t", flush=True)
"""


def run_python(arguments, root, log_path, deadline, journal_path=None):
    """Run Python until it exits, `deadline` passes, or the journal is idle for TEST_TIMEOUT_SECONDS."""
    paths = filter(None, [root, root / "kernels", REPOSITORY_ROOT, os.getenv("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), JOURNAL_VARIABLE: str(journal_path)}
    initial_mtime = journal_path and journal_path.stat().st_mtime
    with log_path.open("a") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=root,
            env=os.environ | variables,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        while process.poll() is None and time.monotonic() < deadline:
            if (
                journal_path
                and initial_mtime < journal_path.stat().st_mtime < time.time() - TEST_TIMEOUT_SECONDS
            ):
                break
            time.sleep(0.05)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL) if hasattr(os, "killpg") else process.kill()
        process.wait()


def run_pytest(name, arguments, root, output_directory, deadline):
    """Return each test's journal entry. After a crash or timeout, a new process runs the pending tests."""
    journal_path, log_path = output_directory / f"{name}.jsonl", output_directory / f"{name}.log"
    journal_path.write_text("")
    log_path.write_text("")
    command = ["-m", "pytest", "-q", "-p", "bench.gpu_journal", "--continue-on-collection-errors", *arguments]
    entries, previous_n_pending = [], None
    while time.monotonic() < deadline:
        run_python(command, root, log_path, deadline, journal_path)
        entries = list(read_journal(journal_path).values())
        if (n_pending := sum(entry["outcome"] == PENDING for entry in entries)) in (0, previous_n_pending):
            break
        previous_n_pending = n_pending
    last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
    return entries or [{"id": name, "outcome": NO_TESTS, "remark": last_line}]


def run_diagnostics(root, output_directory, deadline):
    """Return one line for each check of `gpuclust doctor`, and a warning if it found no GPU."""
    log_path = output_directory / "doctor.log"
    log_path.write_text("")
    run_python(["-c", DIAGNOSTICS_SCRIPT], root, log_path, deadline)
    log_lines = log_path.read_text(errors="replace").splitlines()
    checks = [line.split("\t") for line in log_lines if line.count("\t") == 2]
    lines = [f"{title}: {'' if passed == 'True' else 'PROBLEM: '}{text}" for title, text, passed in checks]
    if not any((title, passed) == ("GPU", "True") and "capability" in text for title, text, passed in checks):
        lines.append("**No GPU was found. Tests ran on the emulator, if at all, and nothing was timed.**")
    return lines


def _render_outcomes(title, entries):
    counts = Counter(entry["outcome"] for entry in entries)
    notes = [
        f"- `{entry['id']}`: {entry['outcome']}. {entry.get('remark', '')}"
        for entry in entries
        if (entry["outcome"] in ("failed", RUNNING) or entry.get("remark"))
        and entry.get("is_installed", True)
    ]
    return [
        "",
        f"## {title}",
        "",
        ", ".join(f"{n} {outcome}" for outcome, n in counts.items()) + ".",
        "",
        *notes,
    ]


def render_report(report):
    lines = ["# GPU report", "", *(f"- {line}" for line in report["machine"])]
    lines += _render_outcomes("Tests", report["tests"]) + _render_outcomes("Benchmarks", report["benchmarks"])
    results = [
        Result(
            **{field: entry[key] for key, field in JSON_FIELDS.items() if key != "remark"},  # listed above
            is_installed=entry["is_installed"],
        )
        for entry in report["benchmarks"]
        if "job" in entry
    ]
    return "\n".join([*lines, "", render_tables(results), ""])


def main(arguments=None, root=REPOSITORY_ROOT):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-report"), help="directory for the report and logs"
    )
    parser.add_argument("--seconds", type=float, default=DEFAULT_TIMEOUT_SECONDS, help="total time limit")
    parser.add_argument("--scale", default="1", help="multiplier for each case's row count")
    options = parser.parse_args(arguments)
    start_time, timeout, directory = time.monotonic(), options.seconds, options.out.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    n_workers = min((os.cpu_count() or 1) * 3 // 4, MAX_WORKERS)
    test_arguments = ["tests", "-m", "cuda and not thorough"]
    test_arguments += ["-n", str(n_workers)] if n_workers > 1 and find_spec("xdist") else []
    bench_arguments = ["bench", "-k", "cuda", "--scale", options.scale]
    report = {
        "machine": run_diagnostics(root, directory, start_time + DIAGNOSTICS_DEADLINE_FRACTION * timeout),
        "tests": run_pytest(
            "tests", test_arguments, root, directory, start_time + TESTS_DEADLINE_FRACTION * timeout
        ),
        "benchmarks": run_pytest("bench", bench_arguments, root, directory, start_time + timeout),
        "seconds": round(time.monotonic() - start_time),
    }
    (directory / "report.json").write_text(json.dumps(report, indent=1))
    (directory / "report.md").write_text(markdown := render_report(report))
    print(markdown)
    outcomes = {
        entry["outcome"] for entry in report["tests"] + report["benchmarks"] if not entry.get("is_peer")
    }
    return int(bool(outcomes & {"failed", RUNNING, NO_TESTS}))


if __name__ == "__main__":
    sys.exit(main())
