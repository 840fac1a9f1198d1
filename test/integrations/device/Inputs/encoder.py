import torch
import transformers as hf

sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
model = hf.BertModel(hf.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)).eval()
ids = torch.randint(50, (2, 9))
with torch.no_grad():
    expected = model(ids)[0]
    model.to("spyre")
    for run in model, torch.compile(model):
        ours = run(ids.to("spyre"))[0]
        assert ours.device.type == "spyre"
        torch.testing.assert_close(ours.cpu(), expected, atol=2e-2, rtol=0)
