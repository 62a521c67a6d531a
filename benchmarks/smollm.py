"""SmolLM2-135M as published, and the states of a short, real fine-tuning run."""

from pathlib import Path

import ml_dtypes
import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M"
CACHE = Path(__file__).parent.parent / "build" / "smollm"
STEPS = range(5, 45, 5)
LEARNING_RATE = 2e-5


def published():
    """The released bf16 weights, by name."""
    import torch
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {k: v.view(torch.int16).numpy().view(ml_dtypes.bfloat16) for k, v in tensors.items()}


def weights(step):
    """The f32 weights after `step` steps, one of STEPS."""
    return _load(f"weights-{step}")


def adam_state():
    """The f32 weights and both Adam moments after the last step."""
    return {"params": weights(STEPS[-1]), "mu": _load("exp_avg"), "nu": _load("exp_avg_sq")}


def _load(name):
    if not (CACHE / "done").exists():
        _train()
    return dict(np.load(CACHE / f"{name}.npz"))


def _train():
    """Fine-tunes with AdamW on the text of Python's built-in help, which every machine has."""
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    CACHE.mkdir(parents=True, exist_ok=True)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train()
    tokens = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values()))["input_ids"]
    batches = torch.tensor(tokens[: STEPS[-1] * 512]).view(-1, 4, 128)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    params = dict(model.named_parameters())
    for step, batch in enumerate(batches, 1):
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in STEPS:
            print(f"fine-tuning {MODEL}: step {step}, loss {loss.item():.3f}", flush=True)
            arrays = {name: p.detach().numpy() for name, p in params.items()}
            np.savez(CACHE / f"weights-{step}.npz", **arrays)
    for moment in ("exp_avg", "exp_avg_sq"):
        arrays = {name: optimizer.state[p][moment].numpy() for name, p in params.items()}
        np.savez(CACHE / f"{moment}.npz", **arrays)
    (CACHE / "done").touch()
