"""Each kind of output, written by a process that is killed at each of its file operations."""

import os
import shutil
import signal
import sys
import threading
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import ktir
from helpers.small_models import rows
from ktir.support import files
from ktir.support.arrays import write_arrays
from ktir.support.files import PREFIX, atomic_folder, whole_folder

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

THEIRS = {"notes.txt": b"mine", "bundle_0/deep/more.txt": b"mine too"}

WRITERS = {
    "save": lambda program, out: program.save(out),
    "superdsc": lambda program, out: program.export_superdsc(out),
    "ktir": lambda program, out: program.export_ktir(out),
    "report": lambda program, out: program.report().write_html(out / "report.html"),
    "npz": lambda program, out: write_arrays(out / "y.npz", {"y": program.result}),
    "safetensors": lambda program, out: write_arrays(out / "y.safetensors", {"y": program.result}),
}


@pytest.fixture(scope="module")
def programs():
    """Two whose files differ in number and in content."""
    scale = rows()
    made = [ktir.compile(f, rows(), cores=1) for f in (lambda x: (x * scale).exp(), torch.tanh)]
    for program in made:
        program.result = program(rows().numpy())
    return made


def snapshot(folder):
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*")}
    return {n: path.read_bytes() for n, path in paths.items() if path.is_file() and PREFIX not in n}


def add_their_files(folder):
    for name, data in THEIRS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def status_of(action, hook):
    """Run it in a child process, since an audit hook cannot be removed again."""
    if not (child := os.fork()):
        try:
            sys.addaudithook(hook)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def at_each_operation(write, root, copies):
    """Copy `root` before each file operation of `write`: what a kill at that moment would leave."""
    copying, seen = threading.Lock(), [None]

    def hook(event, _):
        is_operation = event.startswith(("open", "os.", "shutil.", "ctypes.dlsym"))
        if is_operation and event not in ("os.scandir", "os.walk") and not copying.locked():
            with copying:
                found = {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}
                if found != seen[-1]:
                    seen.append(found)
                    shutil.copytree(root, copies / str(len(seen)))

    assert status_of(write, hook) == 0
    return list(copies.iterdir())


@pytest.mark.parametrize("before", ["nothing", "their files", "an earlier write"])
@pytest.mark.parametrize("kind", WRITERS)
def test_every_moment_has_the_old_or_the_new_content(programs, tmp_path, kind, before):
    write, out = WRITERS[kind], tmp_path / "root" / "out"
    out.parent.mkdir()
    if before == "an earlier write":
        write(programs[0], out)
    if before != "nothing":
        add_their_files(out)
    old = snapshot(out)
    moments = at_each_operation(lambda: write(programs[1], out), out.parent, tmp_path / "copies")
    new = snapshot(out)
    assert old != new and len(moments) > 3
    assert before == "nothing" or THEIRS.items() <= new.items()
    for root in moments:
        assert snapshot(root / "out") in (old, new)
        write(programs[1], root / "out")
        assert snapshot(root / "out") == new and not list(root.rglob(f"{PREFIX}*"))


@pytest.mark.parametrize("kind", ["save", "superdsc"])
def test_with_no_stand_in_a_reader_gets_the_old_files_back(programs, tmp_path, monkeypatch, kind):
    write, out = WRITERS[kind], tmp_path / "root" / "out"
    write(programs[0], out)
    add_their_files(out)
    monkeypatch.chdir(out)
    old = snapshot(out)
    moments = at_each_operation(lambda: write(programs[1], "."), out, tmp_path / "copies")
    new = snapshot(out)
    assert any(snapshot(folder) not in (old, new) for folder in moments)
    for folder in moments:
        assert (ktir.load if kind == "save" else ktir.superdsc.verify)(folder)
        assert snapshot(folder) in (old, new)


def test_a_kill_while_the_old_files_are_put_back_is_undone_too(programs, tmp_path, monkeypatch):
    programs[0].export_superdsc(out := tmp_path / "out")
    monkeypatch.chdir(out)
    old = snapshot(out)
    moments = at_each_operation(lambda: programs[1].export_superdsc("."), out, tmp_path / "first")
    last = max((m for m in moments if list(m.rglob("moves.json"))), key=lambda m: int(m.name))
    for folder in at_each_operation(lambda: whole_folder(last), last, tmp_path / "second"):
        assert snapshot(whole_folder(folder)) == old


def test_a_process_that_really_dies_gives_up_its_lock(programs, tmp_path):
    def die(event, _):
        if event == "os.rename" and next(renames) == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    programs[0].save(out := tmp_path / "out")
    renames = count()
    assert status_of(lambda: programs[1].save(out), die) == -signal.SIGKILL
    assert np.array_equal(ktir.load(out)(rows().numpy()), programs[0].result)
    write_arrays(tmp_path / "other.npz", {})
    assert sorted(os.listdir(tmp_path)) == ["other.npz", "out"]


def test_a_folder_keeps_its_identity_and_what_others_write_meanwhile(tmp_path, monkeypatch):
    add_their_files(out := tmp_path / "out")
    (out / "link").symlink_to("notes.txt")
    swap, swaps, before = files._swap, count(), out.stat()

    def swap_and_write(a, b):
        swap(a, b)
        (out / f"log{next(swaps)}").write_text("theirs")

    monkeypatch.setattr(files, "_swap", swap_and_write)
    with atomic_folder(out) as fresh:
        (fresh / "ours").touch()
    assert os.path.samestat(out.stat(), before) and (out / "link").readlink() == Path("notes.txt")
    assert snapshot(out).keys() == {*THEIRS, "link", "log0", "log1", "ours", ".ktir-files"}


def test_writers_of_one_folder_take_turns(tmp_path):
    def write(name):
        for _ in range(10):
            with atomic_folder(tmp_path / "out") as fresh:
                (fresh / name).touch()
        done.append(name)

    done, threads = [], [threading.Thread(target=write, args=(name,)) for name in "abcd"]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(done) == 4 and len(snapshot(tmp_path)) == 2 and os.listdir(tmp_path) == ["out"]
