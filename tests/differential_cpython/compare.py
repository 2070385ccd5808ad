"""Runs CPython's tests without lastgasp, preloaded and loaded late, and compares their outcomes.

Usage: compare.py PLUGIN [MODULE...]
"""

import contextlib
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import time
import tomllib
import venv
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Slowest first.
MODULES = ["test_signal", "test_subprocess", "test_faulthandler", "test_threading", "test_os"]
WAYS = ["without", "preloaded", "late"]
# For one test. The slowest takes a sixth of it.
DEADLINE_SECONDS = 90
# The tests mostly sleep, but some give a child only so long to start.
CONCURRENT_RUNS = 3 * len(os.sched_getaffinity(0))
# A run must average a snapshot this often.
SECONDS_PER_SNAPSHOT = 10
COUNTS = struct.Struct("QQ")


@dataclass
class Run:
    """What one module did in one of the ways."""

    module: str
    way: str
    ending: str
    seconds: float
    # For each test, "passed", "skipped" or "failed", and why.
    outcomes: dict[str, tuple[str, str]]
    snapshots: int
    failed_snapshots: int
    snapshots_on_disk: int
    log: str


def make_interpreter(home: Path, way: str) -> Path:
    """Makes a virtual environment that loads our libraries, so that the tests' children do too."""
    venv.create(home / "venv", symlinks=True)
    libraries = home.parent
    steps = ["import ctypes"]
    if way == "late":
        plugin = f"ctypes.CDLL({str(libraries / 'liblastgasp_plugin.so')!r}, ctypes.RTLD_GLOBAL)"
        steps.append(f"{plugin}.lastgasp_init({bytes(home / 'reports')!r})")
    snapshots = f"ctypes.CDLL({str(libraries / 'libsnapshots.so')!r})"
    steps.append(f"{snapshots}.start_snapshots({bytes(home / 'counts')!r})")
    (packages,) = home.glob("venv/lib/*/site-packages")
    (packages / "lastgasp.pth").write_text("; ".join(steps) + "\n")
    return home / "venv/bin/python3"


def wait(child: subprocess.Popen[bytes], log: Path) -> str:
    """Waits for as long as tests keep finishing, then ends whatever they left running."""
    ended = os.WEXITED | os.WNOHANG | os.WNOWAIT
    last_moment = time.time() + 6 * DEADLINE_SECONDS
    # It is not reaped yet, so that the group's id cannot pass to another process.
    while not (has_ended := os.waitid(os.P_PID, child.pid, ended)):
        if time.time() > min(log.stat().st_mtime + DEADLINE_SECONDS, last_moment):
            break
        time.sleep(0.1)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    status = child.wait()
    return f"status {status}" if has_ended else "a hang"


def run(work: Path, module: str, way: str) -> Run:
    home = work / f"{module}-{way}"
    (home / "scratch").mkdir(parents=True)
    (home / "counts").write_bytes(COUNTS.pack(0, 0))
    environment = {
        "PATH": "/usr/bin:/bin",
        "LANG": "C.UTF-8",
        "HOME": str(home),
        "TMPDIR": str(home / "scratch"),
        "LASTGASP_DIR": str(home / "reports"),
        "LASTGASP_WATCH_MEMORY": "1",
    }
    if way == "preloaded":
        environment["LD_PRELOAD"] = str(work / "liblastgasp_plugin.so")
    python = make_interpreter(home, way)
    outcomes = home / "outcomes.json"

    start = time.monotonic()
    with (home / "log").open("wb") as log:
        # A shell's background job ignores SIGINT and SIGQUIT, and the tests count on the defaults.
        child = subprocess.Popen(
            ["env", "--default-signal", python, "-B", HERE / "suite.py", module, outcomes],
            cwd=home / "scratch",
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    ending = wait(child, home / "log")
    taken, failed = COUNTS.unpack((home / "counts").read_bytes())
    reports = [json.loads(path.read_bytes()) for path in home.glob("reports/[!.]*/report.json")]
    return Run(
        module=module,
        way=way,
        ending=ending,
        seconds=time.monotonic() - start,
        outcomes=json.loads(outcomes.read_bytes()) if outcomes.exists() else {},
        snapshots=taken,
        failed_snapshots=failed,
        snapshots_on_disk=sum(report["kind"] == "snapshot" for report in reports),
        log=(home / "log").read_text(errors="replace"),
    )


def flaws(run: Run) -> list[str]:
    """Why the run proves nothing, whatever its outcomes."""
    name = f"{run.module}, {run.way}"
    passed = sum(outcome == "passed" for outcome, _ in run.outcomes.values())
    print(
        f"{name}: {passed} of {len(run.outcomes)} passed in {run.seconds:.0f} s, "
        f"{run.snapshots} snapshots taken and {run.failed_snapshots} refused"
    )
    if run.ending != "status 0" or 2 * passed <= len(run.outcomes):
        return [f"{name}: ended with {run.ending} and {passed} tests passed\n{run.log[-1000:]}"]
    if run.way == "without":
        return [f"{name}: lastgasp was loaded"] if run.snapshots else []
    if run.snapshots < run.seconds / SECONDS_PER_SNAPSHOT or not run.snapshots_on_disk:
        return [f"{name}: {run.snapshots} snapshots, {run.snapshots_on_disk} on disk, are too few"]
    return []


def differences(without: Run, other: Run) -> list[str]:
    """The differences that are not listed, and the listed ones that are gone."""
    entries = tomllib.loads((HERE / "differences.toml").read_text()).get("difference", [])
    listed = {test: it for it in entries if other.way in it["ways"] for test in it["tests"]}
    found = []
    for test in sorted(without.outcomes.keys() | other.outcomes.keys()):
        expected, expected_detail = without.outcomes.get(test, ("absent", ""))
        outcome, detail = other.outcomes.get(test, ("absent", ""))
        entry = listed.get(test)
        if outcome == expected:
            if entry and expected == "passed":
                found.append(f"{test}, {other.way}: listed, but no longer differs")
        elif not (entry and entry["reason"] and entry["failure_has"] in detail):
            heading = f"{test}: {expected} without lastgasp, {outcome} {other.way}"
            found.append(f"{heading}\n{detail or expected_detail}")
    return found


def main(plugin: Path, modules: list[str]) -> int:
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(CONCURRENT_RUNS) as pool:
        work = Path(temporary)
        # Some tests start an interpreter as another user.
        work.chmod(0o755)
        shutil.copy(plugin, work / "liblastgasp_plugin.so")
        compiler = ["cc", "-O2", "-shared", "-fPIC", "-pthread", str(HERE / "snapshots.c")]
        subprocess.run([*compiler, "-o", work / "libsnapshots.so", "-ldl"], check=True, timeout=120)
        jobs = [[pool.submit(run, work, module, way) for way in WAYS] for module in modules]
        results = [[job.result() for job in ways] for ways in jobs]

    problems = []
    for without, *others in results:
        problems += [flaw for it in (without, *others) for flaw in flaws(it)]
        for other in others:
            if without.outcomes and other.outcomes:
                problems += differences(without, other)
    for problem in problems:
        print(f"\n=== {problem}")
    print(f"\n{len(problems)} problems" if problems else "No difference but the listed ones.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:] or MODULES))
