"""The pytest plugin at work: watches each test, fails it on a finding, and sums up."""

from __future__ import annotations

import json
from collections.abc import Callable, Generator
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

import pytest

from gradsan import render, settings
from gradsan.integrations import pytest_failures
from gradsan.integrations.scoped_watch import ScopedWatch
from gradsan.launch.outcome import Outcome
from gradsan.model.errors import GradsanError
from gradsan.model.findings import Finding, Report
from gradsan.model.merging import merge
from gradsan.model.words import counted
from gradsan.render import files


class Watching:
    """The hooks that watch each test. They are wrappers of the old style, as pluggy 1.0 knows no other."""

    def __init__(self, config: pytest.Config, is_watched: Callable[[pytest.Item], bool]) -> None:
        self._is_watched = is_watched
        self._format = config.getoption("gradsan_output_format")
        file = config.getoption("gradsan_output_file")
        self._file = files.writable(config.invocation_params.dir / file) if file else None
        if self._format not in render.FORMATS:
            raise GradsanError(f"unknown output format `{self._format}`; the formats are {', '.join(render.FORMATS)}")
        if not find_spec("torch"):
            raise GradsanError("PyTorch is not installed")
        self._settings = settings.load(config.rootpath)
        self._watch = ScopedWatch(report_in_error=False)
        self._refusal = ""  # why the test that is being set up cannot be watched
        self._totals = _Totals()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        try:
            if self._is_watched(item):
                self._watch.begin(self._settings)
            else:
                self._watch.stop()
        except GradsanError as error:
            self._refusal = str(error)
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
        if self._refusal:
            call.excinfo = call.excinfo or pytest_failures.failure(f"gradsan: {self._refusal}")
            _attach((yield).get_result(), Outcome(warnings=[self._refusal]), [])
            self._refusal = ""
            return
        if (seen := self._watch.end(call.excinfo.value if call.excinfo else None)) is None:
            yield
            return
        if call.when != "teardown":
            self._watch.begin(self._settings)
        certain = [finding for finding in seen.findings if not finding.may_have_been_caught]
        failure = pytest_failures.failure(pytest_failures.text_of(certain)) if certain else None
        call.excinfo = call.excinfo or failure  # before the report is made, so that xfail and reruns see a failure
        report = (yield).get_result()
        findings = seen.findings if report.failed and call.excinfo is not failure else certain
        if findings and report.failed and call.excinfo is not failure:
            pytest_failures.explain(report, item, call, findings)
        if call.when == "call" or findings or seen.backwards or seen.report().warnings:
            _attach(report, seen, findings)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._totals.add(report)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._watch.stop()
        if hasattr(session.config, "workerinput"):  # xdist's controller sums up
            return
        self._totals.cut_short = exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
        # Only now, and so only on the terminal: a JUnit file is read one test at a time.
        pytest_failures.shorten_repeats(self._totals.failures)
        if self._file:
            files.save(self._totals.report(), self._format, self._file)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        # Each fault has had its full report already.
        output_format = "concise" if self._file or self._format == "full" else self._format
        terminalreporter.section("gradsan")
        terminalreporter.write(render.render(self._totals.report(), output_format, colour=terminalreporter.hasmarkup))


def _attach(report: Any, seen: Outcome, findings: list[Finding]) -> None:
    """Puts what was seen on a test's report, as text, which xdist can carry to its controller."""
    as_json = [finding.to_json() for finding in findings]
    report.gradsan = json.dumps({"findings": as_json, "backwards": seen.backwards, "warnings": seen.report().warnings})


class _Totals:
    """Sums up the tests' reports, from this process or from xdist's workers."""

    def __init__(self) -> None:
        self.failures: list[tuple[pytest.TestReport, list[Finding]]] = []
        self.cut_short = False
        self._backwards = 0
        self._warnings: dict[str, None] = {}
        self._unwatched: set[str] = set()
        self._excused: set[str] = set()  # tests that had a fault and did not fail

    def add(self, report: pytest.TestReport) -> None:
        if not hasattr(report, "gradsan"):
            if report.when not in ("setup", "teardown") and not report.skipped:  # a call, or a worker's crash
                self._unwatched.add(report.nodeid)
            return
        seen = json.loads(report.gradsan)
        findings = [Finding.from_json(finding) for finding in seen["findings"]]
        self._warnings |= dict.fromkeys(seen["warnings"])
        if findings and not report.failed:
            self._excused.add(report.nodeid)
            return
        self._backwards += seen["backwards"]
        if findings:
            self.failures.append((report, findings))

    def report(self) -> Report:
        findings = merge(deepcopy(finding) for _, found in self.failures for finding in found)  # merging changes them
        seen = Outcome(0, watched=True, findings=findings, backwards=self._backwards, blind_spots=list(self._warnings))
        report = seen.report()
        parts = [report.summary] if findings or self._backwards or not self._excused else []
        if excused := self._excused - {failed.nodeid for failed, _ in self.failures}:
            parts.append(f"not counted: {counted(len(excused), 'test')} with a fault, but xfailed, skipped or rerun")
        parts += [f"not watched: {counted(len(self._unwatched), 'test')}"] if self._unwatched else []
        parts += ["the session was cut short"] if self.cut_short else []
        incomplete = report.incomplete or self.cut_short
        return Report(findings, "; ".join(parts), report.warnings, incomplete)
