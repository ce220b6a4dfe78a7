"""A pytest plugin that keeps one bad kernel, or one missing package, from ending a whole suite.

A worker that ends is reported as its test's failure, and pytest-xdist starts another.
"""

import faulthandler
import os
import re
from collections.abc import Generator
from typing import Any

import pytest

_TEST_SECONDS = float(os.environ.get("TRUEATTN_TEST_SECONDS", "150"))
# After any of these the context refuses all work.
_SPOILS_CONTEXT = re.compile(
    "illegal.(memory|address|instruction)|misaligned.address|launch.fail", re.IGNORECASE
)
_OPTIONAL = re.compile(r"No module named '(diffusers|expecttest|flax|onnx\w*|timm|transformers)\b")

# pytest redirects standard error once it has loaded its plugins.
_error_file = os.dup(2)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol() -> Generator[None, Any, Any]:
    # A thread that waits for a hung kernel never returns to Python, so only an exit can end it.
    faulthandler.dump_traceback_later(_TEST_SECONDS, exit=True, file=_error_file)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    report = yield
    if call.excinfo and report.failed and _SPOILS_CONTEXT.search(str(call.excinfo.value)):
        os.write(_error_file, f"\n{report.nodeid}\n{report.longreprtext}\n".encode())
        os._exit(1)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    report = yield
    if report.failed and (missing := _OPTIONAL.search(report.longreprtext)):
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 0, f"{missing[1]} is not installed")
    return report
