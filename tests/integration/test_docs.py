import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from pydicom.data import get_testdata_file

EXAMPLES = {
    page.name: "\n".join(blocks)
    for page in sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_documented_python_examples_run(page, tmp_path):
    with zipfile.ZipFile(tmp_path / "study.zip", "w") as study:
        study.write(get_testdata_file("CT_small.dcm", download=False), "slice")
    run = subprocess.run([sys.executable, "-c", EXAMPLES[page]], cwd=tmp_path, capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
