import shutil

import pytest

import jaxmarl_ltl as jl

AWKWARD = "=1+$x^2$ <b>&é_%#{"
TASK = """extends = "stag_hunt"
parameters.max_moves = 3
objective.formula = ["F (both_stag ∧ X both_stag) | <>both_hare", "G !unmirrored & F both_stag"]
"""
STUDY = f"""description = "<script>alert(1)</script>"
seeds = 2
set = {{ steps = 2048, num_envs = 16, rollout_steps = 8, hidden = [], episodes = 200 }}
rank.episodes = 200

[[groups]]
tasks = ["{AWKWARD}.toml"]
algorithms = ["ippo", "hc_ippo", "shielded_ippo"]  # the last has no safety formula to keep

[[groups]]
tasks = ["jaxmarl_ltl.envs.stag_hunt:StagHunt"]
algorithms = ["shielded_ippo"]
set = {{ max_moves = 3, safety = "G !player_0_stag" }}

[[groups]]
tasks = ["jaxmarl_ltl.envs.stag_hunt:StagHunt"]
algorithms = ["contract_ippo"]
set = {{ max_moves = 3, safety = "G both_stag & G both_hare" }}
"""


@pytest.fixture(scope="session")
def study_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / f"{AWKWARD}.toml").write_text(TASK, encoding="utf-8")
    (folder / "study.toml").write_text(STUDY, encoding="utf-8")
    return folder / "study.toml"


@pytest.fixture(scope="session")
def finished(study_file):
    return jl.run_study(study_file, out=study_file.parent / "out")


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished.path, tmp_path / "moved")
