import re
import runpy
import unittest
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_the_unit_testing_example_passes():
    example = runpy.run_path(str(ROOT / "examples" / "unit_test_with_allocator.py"))
    suite = unittest.defaultTestLoader.loadTestsFromTestCase(example["SlidingWindowTest"])
    result = suite.run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures) == (3, [], [])


@pytest.mark.parametrize("page", ["cache.md", "scheduler.md"])
def test_the_manual_runs(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    programs = re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL)
    assert programs
    exec("\n".join(programs), {})
