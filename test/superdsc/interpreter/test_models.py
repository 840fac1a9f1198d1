"""Compiled models give PyTorch's answer from their exported files alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ktir


def error(result, reference):
    reference = reference.detach().float().numpy()
    return abs(result.astype(np.float32) - reference).max() / abs(reference).max()


@pytest.mark.parametrize("schema", ["lean", "classic"])
def test_host_functions_run_between_launches(schema, tmp_path):
    def function(ids, table, w):
        return (table[ids + 1] @ w).abs().add(1).lgamma() * 2

    torch.manual_seed(0)
    args = torch.tensor([3, 0, 8]), torch.randn(10, 70), torch.randn(70, 20)
    with pytest.warns(ktir.HostOpWarning):
        ktir.compile(function, args).export_superdsc(tmp_path / "export", schema=schema)
    (result,) = ktir.superdsc.run(tmp_path / "export", *args)
    assert error(result, function(*args)) < 1e-2
    with pytest.raises(ktir.Error, match=r"index 10 in .* is out of range"):
        ktir.superdsc.run(tmp_path / "export", args[0] + 1, *args[1:])

    (tmp_path / "export" / "host.mlir").write_text("func.func @")
    with pytest.raises(ktir.Error, match=r"host\.mlir"):
        ktir.superdsc.run(tmp_path / "export", *args)


def test_a_cache_is_written_in_place(tmp_path):
    def function(cache, position, x):
        return cache.index_copy_(0, position, x * 2).sum(0)

    torch.manual_seed(0)
    cache, position, x = torch.ones(8, 70).half(), torch.tensor([5]), torch.randn(1, 70).half()
    ktir.compile(function, (cache, position, x)).export_superdsc(tmp_path / "export")
    expected = cache.clone()
    (result,) = ktir.superdsc.run(tmp_path / "export", cache, position, x)
    assert error(result, function(expected, position, x)) < 1e-2
    assert error(cache.numpy(), expected) < 1e-3


def test_convolution_and_pooling(tmp_path):
    def function(x, w, depthwise):
        x = F.max_pool2d(F.conv2d(x, w, stride=2, padding=1), 3, 2, 1)
        return F.avg_pool2d(F.conv2d(x, depthwise, padding=2, dilation=2, groups=70), 2)

    torch.manual_seed(0)
    args = torch.randn(2, 3, 24, 24), torch.randn(70, 3, 3, 3), torch.randn(70, 1, 3, 3)
    ktir.compile(function, args, strict=True).export_superdsc(tmp_path / "export")
    (result,) = ktir.superdsc.run(tmp_path / "export", *args)
    assert error(result, function(*args)) < 1e-2


@pytest.mark.models
def test_minilm(tmp_path):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = AutoModel.from_pretrained(name).eval().half()
    texts = ["A stick is 128 bytes.", "Each of the 32 cores has a scratchpad of its own."]
    tokens = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    args = tokens["input_ids"], tokens["attention_mask"]
    ktir.compile(model, args, strict=True).export_superdsc(tmp_path / "export")
    hidden, _ = ktir.superdsc.run(tmp_path / "export", *args)
    assert error(hidden, model.float()(*args).last_hidden_state) <= 2e-2
