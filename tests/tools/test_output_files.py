"""Atomic replacement of output files."""

import stat

import pytest

from fetaltrack.tools.io.output_files import open_atomic


@pytest.mark.parametrize(("mode", "content"), [("w", "né"), ("wb", "né".encode())])
def test_open_atomic_replaces_the_file_when_the_block_completes(tmp_path, mode, content):
    path = tmp_path / "result"
    path.write_text("old")
    with open_atomic(path, mode) as file:
        file.write(content)
        file.flush()
        assert path.read_text() == "old"
    assert path.read_bytes() == "né".encode()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == [path]


def test_open_atomic_keeps_the_old_file_when_the_block_raises(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), open_atomic(path) as file:
        file.write("new")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]
