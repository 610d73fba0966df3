import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if "```python" in p.read_text()]


def test_the_training_script_learns():
    command = [sys.executable, ROOT / "scripts/train.py", "--seeds", "2", "--steps", "100000"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    scores = [float(score) for score in re.findall(r"satisfaction \(([\d.]+)", output)]
    assert len(scores) == 2
    assert min(scores) > 0.9


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_documented_python_runs_and_prints_what_it_says(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))

    exec(code, {})

    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised
