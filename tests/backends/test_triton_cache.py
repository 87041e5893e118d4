"""Triton's entries in the kernel cache survive what the CUDA kernels' do."""

import errno
import shutil
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

from tetrad.backends.triton import compiler, programs  # noqa: E402


def build():
    return compiler.build(programs.combine(torch.bfloat16), compiler.gpu_target("sm_80"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TETRAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


DAMAGES = {
    "emptied": lambda path, data: path.write_bytes(b""),
    "one bit flipped": lambda path, data: path.write_bytes(data[:-1] + bytes([data[-1] ^ 1])),
    "deleted": lambda path, data: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_compiled_again(cache, damage):
    first = build()
    assert not first.cached
    for suffix in ".cubin", ".json", ".group", ".cubin.sha256":
        (path,) = cache.rglob(f"*{suffix}")
        DAMAGES[damage](path, path.read_bytes())
        again = build()
        assert not again.cached and again.kernel.kernel == first.kernel.kernel
        assert build().cached


@pytest.mark.parametrize("writes", [0, 3])
def test_a_full_disk_costs_only_a_warning(cache, monkeypatch, writes):
    write, left = Path.write_bytes, iter(range(writes))

    def write_while_there_is_room(path, data):
        if path.is_relative_to(cache) and next(left, None) is None:
            write(path, data[:1])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as full, pytest.warns(RuntimeWarning, match="cannot write its kernel cache.*No space"):
        full.setattr(Path, "write_bytes", write_while_there_is_room)
        first = build()
        assert not build().cached
    assert not list(cache.rglob("*.tmp"))
    assert build().kernel.kernel == first.kernel.kernel and build().cached


def test_the_cache_may_move_and_tritons_settings_stay(cache, monkeypatch):
    build()
    monkeypatch.setenv("TETRAD_CACHE_DIR", str(shutil.move(cache, cache.with_name("moved"))))
    assert build().cached and triton.knobs.cache.manager_class is None
