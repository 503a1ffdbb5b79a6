import re
import subprocess

import pytest
from harness import TOP


@pytest.mark.slow
def test_the_demo_resumes_to_the_same_result():
    shown = subprocess.check_output([TOP / "bin/demo"], text=True)
    assert "ckptwrap: resuming" in shown and shown.count("is the same, byte for byte") == 2


def test_the_docs_show_the_submit_lines_that_the_pool_tests_run():
    shown = re.search(
        r"```\n(executable = .*?)```", (TOP / "docs/htcondor.md").read_text(), re.DOTALL
    )[1]
    assert (TOP / "examples/amber/job.sub").read_text().startswith(shown)
