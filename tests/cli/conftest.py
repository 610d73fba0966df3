import pytest

from jaxmarl_ltl.cli import main


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        try:
            actual = main(arguments)
        except SystemExit as exit:
            actual = exit.code
        output = capsys.readouterr()
        assert actual == status, output.err
        return output

    return run
