"""`format_1` is a study as the first release wrote it, with its paths made relative."""

from pathlib import Path

import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl.studies import rankings
from jaxmarl_ltl.studies.results import gather

STORED = Path(__file__).with_name("format_1")


def test_a_study_of_format_1_opens_whole():
    results = gather([STORED])
    plain, shielded = (task.variants[0].seeds[0] for task in results.tasks)
    masses = [rankings.find_any(results.studies, task).mass for task in results.tasks]

    assert results.title == "A study of format 1"
    assert [gap.status for gap in results.gaps] == ["unrealizable"]
    assert (plain.exploitability.method, shielded.exploitability.method) == ("exact", "learned")
    assert [mass.sum() for mass in masses] == pytest.approx([1, 1])
    replayed = jl.evaluate(plain.run, 2000).seeds[0].satisfaction
    assert replayed == pytest.approx(plain.result.satisfaction, abs=0.06)  # of 200 episodes
    assert jl.evaluate(shielded.run).to_json()["seeds"][0]["violations"] == 0
