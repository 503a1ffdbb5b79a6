import subprocess

import pytest
from harness import TOP


@pytest.mark.slow
def test_the_demo_resumes_to_the_same_result():
    shown = subprocess.check_output([TOP / "bin/demo"], text=True)
    assert "ckptwrap: resuming" in shown and shown.count("is the same, byte for byte") == 2
