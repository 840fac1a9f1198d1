import copy
import hashlib
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import ktir
from helpers.small_models import Counter, Mlp, gamma, mlp, rows
from ktir.dialect.module import STAGES

FILES = [".ktir-files", "program.json", "signature.json", "weights.safetensors"]
FILES += [f"{stage}.mlir" for stage in STAGES]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    program, folder = ktir.compile(*mlp()), tmp_path_factory.mktemp("saved")
    program.save(folder)
    return program, folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[1], tmp_path / "copy")


def edit_manifest(folder, change):
    manifest = json.loads((folder / "program.json").read_text())
    change(manifest)
    (folder / "program.json").write_text(json.dumps(manifest))


def forge(folder, name, text):
    """Replace a file, and its checksum with it."""
    (folder / name).write_text(text)
    digest = hashlib.sha256(text.encode()).hexdigest()
    edit_manifest(folder, lambda manifest: manifest["sha256"].update({name: digest}))


def test_a_loaded_program_is_the_same_program(original, tmp_path):
    program, folder = original
    assert sorted(file.name for file in folder.iterdir()) == sorted(FILES)
    assert len({file.stat().st_mode for file in folder.iterdir()}) == 1
    loaded = ktir.load(folder)
    assert torch.equal(loaded(rows()), program(rows()))
    assert loaded.report().to_dict() == program.report().to_dict()
    assert [loaded.ir(stage) for stage in STAGES] == [program.ir(stage) for stage in STAGES]
    loaded.save(tmp_path)
    assert (tmp_path / "program.json").read_text() == (folder / "program.json").read_text()


@pytest.mark.slow
def test_a_new_process_needs_no_model_code_and_unpickles_nothing(tmp_path):
    with pytest.warns(ktir.HostOpWarning):
        program = ktir.compile(*gamma())
    program.save(tmp_path / "saved")
    np.savez(tmp_path / "data.npz", x=rows().numpy(), y=program(rows().numpy()))
    script = """
import sys, numpy, ktir
def forbid(event, arguments):
    assert event != "pickle.find_class", arguments
sys.addaudithook(forbid)
data = numpy.load("data.npz")
assert ktir.load("saved")(data["x"]).tobytes() == data["y"].tobytes()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_state_and_bfloat16_are_saved(tmp_path):
    x = rows().bfloat16()
    program = ktir.compile(Counter().bfloat16(), x)
    program(x)
    program.save(tmp_path)
    loaded = ktir.load(tmp_path)
    for _ in range(2):
        assert torch.equal(loaded(x), program(x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_copy_goes_on_from_the_same_state_by_itself(duplicate):
    program = ktir.compile(Counter(), rows())
    program(rows())
    twin = duplicate(program)
    ahead = [twin(rows()) for _ in range(2)]
    assert not torch.equal(*ahead) and all(torch.equal(y, program(rows())) for y in ahead)
    with pytest.raises(ktir.Error, match="give args"):
        duplicate(ktir.compile(Counter()))


def test_exports_and_ir_take_inputs_in_the_order_of_the_parameters(tmp_path):
    a, b, c = (torch.full((4, 64), value).half() for value in (1, 2, 8))
    program = ktir.compile(lambda a, b, *, c: (a - b) * c, (), {"c": c, "b": b, "a": a})
    program.export_superdsc(tmp_path)
    assert (ktir.superdsc.run(tmp_path, a, b, c)[0] == -8).all()
    assert (ktir.compile(program.ir("graph"))(a, b, c) == -8).all()


def test_meta_and_resumed_programs_are_saved(tmp_path):
    with torch.device("meta"):
        model = Mlp().half()
    ktir.compile(model, rows().to("meta")).save(tmp_path)
    with pytest.raises(ktir.Error, match="meta"):
        ktir.load(tmp_path)(rows())
    program = ktir.compile(ktir.compile(torch.exp, rows()).ir("spmd"))
    program.save(tmp_path)
    assert torch.equal(ktir.load(tmp_path)(rows()), program(rows()))


@pytest.mark.parametrize("name", FILES)
def test_half_a_file_is_refused(folder, name):
    data = (folder / name).read_bytes()
    (folder / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(ktir.Error, match=name):
        ktir.load(folder)


@pytest.mark.parametrize("name", FILES[1:])
def test_an_altered_or_missing_file_is_refused(folder, name):
    data = bytearray((folder / name).read_bytes())
    data[len(data) // 2] ^= 1
    (folder / name).write_bytes(data)
    with pytest.raises(ktir.Error, match="cannot load"):
        ktir.load(folder)
    (folder / name).unlink()
    with pytest.raises(ktir.Error, match=f"{name} is missing"):
        ktir.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest.update(version=3), "version 3, newer than"),
        (lambda manifest: manifest.update(format="other"), "does not describe"),
        (lambda manifest: manifest["sha256"].update({"../outside": ""}), "wrong files"),
        (lambda manifest: manifest["sha256"].pop("weights.safetensors"), "does not list"),
    ],
)
def test_a_wrong_manifest_is_refused(folder, change, message):
    edit_manifest(folder, change)
    with pytest.raises(ktir.Error, match=message):
        ktir.load(folder)


@pytest.mark.parametrize("name", ["signature.json", "weights.safetensors", "loops.mlir"])
def test_nonsense_with_a_right_checksum_is_refused(folder, name):
    forge(folder, name, "[1]")
    with pytest.raises(ktir.Error):
        ktir.load(folder)(rows())


def test_a_host_function_cannot_read_a_file(tmp_path):
    (tmp_path / "private").write_bytes(bytes(1024))
    tensor = "!torch.vtensor<[512],f16>"
    text = f"""
    module attributes {{ktir.stage = "loops"}} {{
      func.func private @read() -> {tensor} attributes {{ktir.kind = "prep", ktir.ops = []}} {{
        %name = torch.constant.str "{tmp_path / "private"}"
        %none = torch.constant.none
        %size = torch.constant.int 512
        %half = torch.constant.int 5
        %x = torch.operator "torch.aten.from_file"(%name, %none, %size, %half, %none, %none, %none)
          : (!torch.str, !torch.none, !torch.int, !torch.int, !torch.none, !torch.none, !torch.none)
          -> {tensor}
        return %x : {tensor}
      }}
      func.func @main() -> {tensor} {{
        %data = call @read() : () -> {tensor}
        return %data : {tensor}
      }}
    }}"""
    ktir.compile(text).save(tmp_path / "saved")
    with pytest.raises(ktir.Error, match="from_file"):
        ktir.load(tmp_path / "saved")()


def test_what_is_not_a_saved_program_is_refused(tmp_path):
    for path in (tmp_path, tmp_path / "missing", None):
        with pytest.raises(ktir.Error):
            ktir.load(path)


def test_a_failed_save_keeps_the_earlier_program(original, folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("safetensors.numpy.save_file", full)
    with pytest.raises(ktir.Error, match="No space left"):
        ktir.compile(torch.exp, rows()).save(folder)
    assert torch.equal(ktir.load(folder)(rows()), original[0](rows()))
