import json
from pathlib import Path

import pytest

import ktir
from ktir.support.files import LEDGER, atomic_file, atomic_folder, whole_folder


def write(folder, files):
    with atomic_folder(folder) as fresh:
        for name, text in files.items():
            (fresh / name).parent.mkdir(parents=True, exist_ok=True)
            (fresh / name).write_text(text)


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_text() if path.is_file() else None
        for path in folder.rglob("*")
        if path.name != LEDGER
    }


def test_a_second_write_replaces_ours_and_keeps_theirs(tmp_path):
    out = tmp_path / "deep" / "out"
    write(out, {"a/1": "old", "b/2": "old", "top": "old"})
    (out / "a" / "notes").write_text("mine")
    write(out, {"top": "new"})
    assert contents(out) == {"a": None, "a/notes": "mine", "top": "new"}


def test_a_foreign_file_in_the_way_is_refused(tmp_path):
    (tmp_path / "manifest.json").write_text("mine")
    with pytest.raises(ktir.Error, match=r"did not write the manifest\.json"):
        write(tmp_path, {"other": "new", "manifest.json": "new"})
    assert contents(tmp_path) == {"manifest.json": "mine"}


@pytest.mark.parametrize("writer", [atomic_file, atomic_folder])
def test_an_interrupted_first_write_leaves_nothing(tmp_path, writer):
    with pytest.raises(KeyboardInterrupt), writer(tmp_path / "out"):
        raise KeyboardInterrupt
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("moves", range(6))
def test_an_interrupt_at_any_move_puts_everything_back(tmp_path, monkeypatch, moves):
    write(tmp_path, {"a/1": "old", "top": "old"})
    before, rename, count = contents(tmp_path), Path.rename, iter(range(100))

    def interrupted(source, destination):
        if next(count) == moves:
            raise KeyboardInterrupt
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, {"b/1": "new", "top": "new"})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("is_torn", [False, True])
def test_what_a_killed_write_left_is_undone(tmp_path, is_torn):
    """Every release lays out its unfinished writes in this way."""
    space, journal = ".ktir-writing-00000000", json.dumps({"old": ["a"], "new": ["a", "b"]})
    if is_torn:
        left = {"a": "old", f"{space}/new/a": "new", f"{space}/moves.json": journal[:9]}
    else:
        left = {"a": "new", f"{space}/old/a": "old", f"{space}/moves.json": journal}
    for name, text in (left | {f"{space}/new/b": "new", "notes": "mine"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert contents(whole_folder(tmp_path)) == {"a": "old", "notes": "mine"}


def test_a_ledger_cannot_reach_outside_its_folder(tmp_path):
    out, precious = tmp_path / "out", tmp_path / "precious"
    precious.write_text("mine")
    out.mkdir()
    (out / "link").symlink_to(tmp_path)
    names = ["../precious", str(precious), "link/precious", "ours"]
    (out / "ours").write_text("old")
    (out / LEDGER).write_text(json.dumps({"holds": "an export", "files": names}))
    write(out, {"top": "new"})
    assert precious.read_text() == "mine" and not (out / "ours").exists()


def test_one_kind_of_output_does_not_replace_another(tmp_path):
    write(tmp_path, {"top": "old"})
    with pytest.raises(ktir.Error, match="it holds an export"), atomic_folder(tmp_path, "a model"):
        pass
    assert contents(tmp_path) == {"top": "old"}


def test_a_failed_file_write_keeps_the_old_text(tmp_path):
    (tmp_path / "page").write_text("old")
    with pytest.raises(ktir.Error, match="disk full"), atomic_file(tmp_path / "page") as file:
        file.write_text("half")
        raise OSError(28, "disk full")
    assert contents(tmp_path) == {"page": "old"}


def test_files_and_folders_do_not_replace_each_other(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ktir.Error, match="it is a file"):
        write(tmp_path / "file", {})
    with pytest.raises(ktir.Error, match="it is a folder"), atomic_file(tmp_path):
        pass
