import copy
import io
import warnings

import pytest
import torch

host = torch.arange(12.0).reshape(3, 4)
x = host.to("spyre")
x.T[1].mul_(2), host.T[1].mul_(2)
torch.save(x, file := io.BytesIO())
for same in x, copy.deepcopy(x), torch.load(io.BytesIO(file.getvalue())):
    assert same.device == torch.device("spyre:0") and torch.equal(same.cpu(), host)
assert x.half().device_tensor_layout().device_size[-1] == 64 and host.device_tensor_layout() is None
assert torch.spyre.is_available() and torch.spyre.device_count() == 1
with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
    x + host
with pytest.raises(RuntimeError, match="invalid device ordinal"):
    host.to("spyre:1")
with warnings.catch_warnings(record=True, action="always") as raised:
    for _ in range(2):
        torch.testing.assert_close(x.lgamma().cpu(), host.lgamma())
assert [each.category.__name__ for each in raised] == ["HostOpWarning"]
with torch.autocast("spyre", torch.float16):
    assert (x @ x.T).dtype == torch.float16
