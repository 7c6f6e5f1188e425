"""The training scripts' shortcuts compute what the saved pipeline computes."""

import math
from pathlib import Path

import torch

from loragraft import demo


def test_the_text_encoders_training_forwards_match_transformers(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    from networks import clip_pooled, t5_states

    pipeline, prompt = demo.load(None), "a red apple, 42!"
    clip_ids = pipeline.tokenizer(prompt, padding="max_length", max_length=32, return_tensors="pt").input_ids
    t5_ids = pipeline.tokenizer_2(prompt, padding="max_length", max_length=16, return_tensors="pt").input_ids
    pads = (t5_ids == 0)[:, None, None]
    as_512 = pads * math.log(1 + (512 - 16) / pads.sum())
    with torch.no_grad():
        states, pooled, _ = pipeline.encode_prompt(prompt, max_sequence_length=512)
        torch.testing.assert_close(clip_pooled(pipeline.text_encoder, clip_ids), pooled, atol=1e-4, rtol=0)
        torch.testing.assert_close(
            t5_states(pipeline.text_encoder_2, t5_ids, as_512), states[:, :16], atol=1e-4, rtol=0
        )
