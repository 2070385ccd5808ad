"""Runs one of CPython's test modules, and writes each test's outcome as JSON: `suite.py MODULE FILE`."""

import faulthandler
import importlib
import json
import sys
import unittest
from pathlib import Path


def names_in(tests: unittest.TestSuite | unittest.TestCase) -> list[str]:
    if isinstance(tests, unittest.TestCase):
        return [tests.id()]
    return [name for test in tests for name in names_in(test)]


def main(module: str, output: Path) -> None:
    # As CPython's own runner does. Resources are the network, large files and the like.
    faulthandler.enable()
    vars(importlib.import_module("test.support"))["use_resources"] = []

    tests = unittest.defaultTestLoader.loadTestsFromName(f"test.{module}")
    outcomes = dict.fromkeys(names_in(tests), ("passed", ""))
    result = unittest.TextTestRunner(verbosity=2).run(tests)
    unusual = {"skipped": result.skipped, "failed": result.failures + result.errors}
    for outcome, entries in unusual.items():
        for test, detail in entries:
            # A subtest counts for its test. A class that could not be set up gets an entry of its own.
            outcomes[getattr(test, "test_case", test).id()] = (outcome, detail)
    output.write_text(json.dumps({name.removeprefix("test."): it for name, it in outcomes.items()}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
