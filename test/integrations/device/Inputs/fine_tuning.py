"""LoRA under `Trainer`, with nothing in it about the device. It prints what it logged."""

import json
import os
import sys
import tempfile

import peft
import torch
import transformers as hf

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
config = hf.LlamaConfig(vocab_size=64, num_hidden_layers=1, initializer_range=0.2, **sizes)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(8, (16, 12))]


def trainer(folder):
    hf.set_seed(0)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    arguments = hf.TrainingArguments(
        folder,
        max_steps=4,
        learning_rate=0.02,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=2,
        gradient_accumulation_steps=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
        use_cpu="--cpu" in sys.argv,
    )
    model = peft.get_peft_model(hf.LlamaForCausalLM(config), lora)
    return hf.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])


def losses(trainer):
    logged = trainer.state.log_history
    return [each[key] for each in logged for key in ("loss", "eval_loss") if key in each]


with tempfile.TemporaryDirectory() as own:
    folder = os.environ.get("SHARED_FOLDER", own)
    (first := trainer(folder)).train()
    (resumed := trainer(folder)).train(resume_from_checkpoint=f"{folder}/checkpoint-2")
device = next(resumed.model.parameters()).device.type
print(json.dumps({"device": device, "first": losses(first), "resumed": losses(resumed)}))
