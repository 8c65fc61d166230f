"""The outputs of one run are replaced together or not at all."""

import signal
from pathlib import Path

import pytest

from tests.cli.helpers import SAMPLE_CSV, invoke, write_file

pytestmark = pytest.mark.usefixtures("temp_working_directory")


OUTPUTS = {"--output": "out.csv", "--save-model": "model", "--plot": "out.png"}
WRITERS = ["gpuclust._io.write._copy_rows", "gpuclust.save", "matplotlib.figure.Figure.savefig"]


@pytest.fixture(autouse=True)
def _install_default_sigint_handler():
    """A background process inherits SIGINT as ignored, and the command then leaves it ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def run_over_old_outputs():
    """Return the exit status, and how many outputs were replaced."""
    arguments = [
        argument for option, path in OUTPUTS.items() for argument in (option, write_file("old", path))
    ]
    result = invoke("kmeans", write_file(SAMPLE_CSV), "-k", "2", "--backend", "reference", *arguments)
    assert {path.name for path in Path().iterdir()} == {"in.csv", *OUTPUTS.values()}
    return result.exit_code, sum(Path(path).read_bytes() != b"old" for path in OUTPUTS.values())


@pytest.mark.parametrize("writer", WRITERS)
def test_a_failed_write_leaves_all_old_outputs(writer, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(writer, raise_disk_full)
    assert run_over_old_outputs() == (1, 0)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_a_write_leaves_all_old_outputs(writer, signal_number, monkeypatch):
    def interrupt_as_duckdb_does(*_):
        try:
            signal.raise_signal(signal_number)
        except KeyboardInterrupt:
            raise RuntimeError("Query interrupted") from None

    handler = signal.getsignal(signal_number)
    monkeypatch.setattr(writer, interrupt_as_duckdb_does)
    assert run_over_old_outputs() == (128 + signal_number, 0)
    assert signal.getsignal(signal_number) == handler


def test_a_signal_between_the_renames_leaves_all_new_outputs(monkeypatch):
    replace = Path.replace

    def replace_and_signal(source, target):
        replace(source, target)
        if target.name == "out.csv":
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Path, "replace", replace_and_signal)
    assert run_over_old_outputs() == (128 + signal.SIGTERM, 3)
