"""Removal of the temporary files and directories of killed processes."""

import subprocess
import sys

import pytest

from maha_jax.base import files


@pytest.fixture
def dead_process_id():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        return process.pid  # leaving the context waits for the process to exit


def test_atomic_write_removes_partial_files_of_dead_processes_only(tmp_path, dead_process_id):
    (tmp_path / f".{files._HOST_ID}{dead_process_id:08x}{'0' * 16}.partial").touch()
    with files.atomic_write(tmp_path / "a") as file:
        files.write_text(tmp_path / "b", "b")
        file.write(b"a")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "a", "b": "b"}


def test_create_temporary_directory_removes_directories_of_dead_processes(tmp_path, monkeypatch, dead_process_id):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr("os.getpid", lambda: dead_process_id)
        unclosed_context = files.create_temporary_directory()
        (unclosed_context.__enter__() / "checkpoint").touch()
    with files.create_temporary_directory() as first_directory, files.create_temporary_directory() as second_directory:
        assert set(tmp_path.iterdir()) == {first_directory, second_directory}
    assert not list(tmp_path.iterdir())
