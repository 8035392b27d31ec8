import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from vllm_kimi_plugin import storage
from vllm_kimi_plugin.errors import PluginError


@pytest.mark.parametrize("limit", [2**20, 3 * 2**19])
def test_the_limit_is_exact(tmp_path, limit):
    (path := tmp_path / "file").write_bytes(bytes(limit))
    assert len(storage.read_bytes(path, limit)) == limit
    path.write_bytes(bytes(limit + 1))
    with pytest.raises(PluginError, match="larger than the limit"):
        storage.read_bytes(path, limit)


def test_a_write_that_does_not_reach_the_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_descriptor):
        raise OSError(28, os.strerror(28))

    (path := tmp_path / "file").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(PluginError, match="No space left"):
        storage.write_atomically(path, "new")
    assert {one: one.read_text() for one in tmp_path.iterdir()} == {path: "old"}


def test_a_home_that_was_not_found_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(PluginError, match="no home folder"):
        storage.write_atomically(Path("~/.cache/file"), "")
    assert not list(tmp_path.iterdir())


def test_a_lock_says_when_it_waits(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(storage, "_QUIET_SECONDS", 0)
    path, holder = tmp_path / "results.json", ExitStack()
    holder.enter_context(storage.locked(path))
    assert capsys.readouterr().err == ""
    with pytest.raises(PluginError, match="another process has held"), storage.locked(path, 0):
        pass
    assert capsys.readouterr().err == f"vllm-kimi: waiting for another process, which is using {path}\n"
    with storage.locked(path, say=lambda _: holder.close()):
        path.touch()
    assert path.exists()
