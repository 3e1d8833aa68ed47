"""The cache folder may be shared, damaged or impossible to write."""

import asyncio
import errno
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import platformdirs.windows
import pytest

from linmat.core import cache
from linmat.core.files import replacing
from linmat.models import downloads

from .children import command


@pytest.mark.parametrize("system", ["linux", "darwin"])
def test_the_folder_on_unix_is_the_released_one(tmp_path, monkeypatch, system):
    monkeypatch.setattr(cache, "sys", SimpleNamespace(platform=system))
    monkeypatch.delenv("LINMAT_CACHE_DIR", raising=False)
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.folder() == tmp_path / ".cache" / "linmat"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.folder() == tmp_path / "linmat"


def test_the_folder_on_windows_is_the_released_one(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(platformdirs, "PlatformDirs", platformdirs.windows.Windows)
    monkeypatch.setattr(platformdirs.windows, "get_win_folder", {"CSIDL_LOCAL_APPDATA": str(tmp_path)}.get)
    monkeypatch.delenv("LINMAT_CACHE_DIR", raising=False)
    assert cache.folder() == tmp_path / "linmat"


def test_importing_does_not_load_platformdirs():
    code = "import sys, linmat, linmat.core.cache; print('platformdirs' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_variable_chooses_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LINMAT_CACHE_DIR", str(tmp_path / "own"))
    assert cache.folder() == tmp_path / "own"


def test_what_is_in_the_way_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    assert not cache.write_atomically(tmp_path / "file" / "entry", b"new")
    assert not cache.write_atomically(tmp_path / "folder", b"new")
    assert cache.write_atomically(tmp_path / "a" / "b" / "entry", b"new")
    assert sorted(os.listdir(tmp_path)) == ["a", "file", "folder"]


@pytest.mark.parametrize("failing", ["builtins.open", "os.replace"])
@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_a_read_only_or_full_disk_leaves_the_old_entry(tmp_path, monkeypatch, failing, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    assert cache.write_atomically(tmp_path / "entry", b"old")
    with monkeypatch.context() as patch:
        patch.setattr(failing, refuse)
        assert not cache.write_atomically(tmp_path / "entry", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_two_processes_fill_and_trim_one_cache_of_kernels(tmp_path):
    pytest.importorskip("cuda.bindings")
    code = """
        import sys
        from linmat.backends.cuda import compiler
        from linmat.backends.cuda.kernel import Source
        compiler._MAX_CACHED_FILES = 8
        compiler.build = lambda source, capability: repr(source).encode() * 999
        print(flush=True), sys.stdin.read()
        for turn in range(400):
            source = Source.of("claim.cu", THREADS=turn % 13)
            assert compiler.image(source, 90) == compiler.build(source, 90)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    both = [
        subprocess.Popen(command(code), env=os.environ | {"LINMAT_CACHE_DIR": str(tmp_path)}, **pipes) for _ in "ab"
    ]
    for process in both:
        process.stdout.readline()
    for process in both:
        process.stdin.close(), process.stdout.close()
    assert [process.wait(240) for process in both] == [0, 0]
    names = os.listdir(tmp_path / "cuda")
    assert 0 < len(names) <= 10
    assert not any(name.endswith(".partial") for name in names)


def test_downloads_go_to_the_chosen_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LINMAT_CACHE_DIR", str(tmp_path))
    kept = tmp_path / "some/model/config.json"
    kept.parent.mkdir(parents=True)
    kept.write_text("{}")
    assert asyncio.run(downloads.download("some/model", "config.json")) == kept


@pytest.mark.parametrize("refusal", [None, OSError(errno.ENOTSUP, "not on this file system")])
def test_a_mac_flushes_the_drive_itself_where_it_can(tmp_path, monkeypatch, refusal):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    with (
        mock.patch.object(fcntl, "fcntl", side_effect=refusal) as full,
        mock.patch("os.fsync") as plain,
        replacing(tmp_path / "layer", durable=True) as file,
    ):
        file.write(b"whole")
    assert full.call_args.args[1] == 51
    assert plain.called == (refusal is not None)
    assert (tmp_path / "layer").read_bytes() == b"whole"


def test_a_mac_whose_drive_fails_keeps_the_old_file(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    (tmp_path / "layer").write_bytes(b"old")
    with (
        mock.patch.object(fcntl, "fcntl", side_effect=OSError(errno.EIO, "the drive failed")),
        pytest.raises(OSError, match="the drive failed"),
        replacing(tmp_path / "layer", durable=True) as file,
    ):
        file.write(b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
