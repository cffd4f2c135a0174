import pytest
from conftest import ROOT, shell


@pytest.mark.parametrize("project", ["snakemake", "cwl"])
def test_an_unmodified_project_leaves_the_same_results_as_without_ifs(project, tmp_path):
    table = shell(f"{ROOT}/benches/compare/in_place.py --size 4 --rounds 1 {project}", tmp_path)
    assert table.splitlines()[-1].startswith(f"| {project} |")
