"""A generation, with SD.Next's table of calls to the extra networks."""

import copy
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

from modules import extra_networks, infotext, prompt_parser_diffusers, script_callbacks, sd_hijack_te, sd_models, shared


@dataclass
class StableDiffusionProcessingTxt2Img:
    prompt: str = ""
    seed: int = 0
    steps: int = 20
    width: int = 1024
    height: int = 1024
    batch_size: int = 1
    n_iter: int = 1
    enable_hr: bool = False
    hr_second_pass_steps: int = 20
    refiner_prompt: str = ""
    is_hr_pass: bool = False
    iteration: int = 0
    xyz: bool = False
    do_not_save_samples: bool = False
    do_not_save_grid: bool = False
    override_settings: dict = field(default_factory=dict)
    extra_generation_params: dict = field(default_factory=dict)

    def close(self):
        pass


class InterruptError(Exception):
    pass


def encode(text, tags):
    tagged = str((text, [tag.items for tag in tags], shared.opts.lora_apply_te))
    by_tags, by_text = prompt_parser_diffusers.cache, sd_hijack_te.prompt_cache.cache
    if tagged not in by_tags:
        if text not in by_text:
            by_text[text] = shared.sd_model.encode_prompt(text, None, device="cpu", max_sequence_length=16)[:2]
        by_tags[tagged] = by_text[text]
    return by_tags[tagged]


def end_step(pipe, step, timestep, tensors):
    shared.state.sampling_step += 1
    if shared.state.interrupted:
        raise InterruptError
    return tensors


def denoise(p, text, tags, steps, seeds, **arguments):
    embeds, pooled = encode(text, tags)
    sd_models.apply_offload()
    shared.sd_model = copy.copy(shared.sd_model)  # switching task makes a new pipeline of the same components
    shared.state.begin("Inference")
    return shared.sd_model(
        prompt_embeds=embeds.expand(len(seeds), -1, -1),
        pooled_prompt_embeds=pooled.expand(len(seeds), -1),
        num_inference_steps=steps,
        width=p.width,
        height=p.height,
        generator=[torch.Generator().manual_seed(seed) for seed in seeds],
        callback_on_step_end=end_step,
        **arguments,
    ).images


def process_batch(p, seeds):
    text, tags = extra_networks.split_tags(p.prompt)
    extra_networks.activate_filtered(p, tags)
    result = denoise(p, text, tags, p.steps, seeds, output_type="latent" if p.enable_hr else "pil")
    if p.enable_hr:
        p.is_hr_pass = True
        if p.refiner_prompt:
            text, tags = extra_networks.split_tags(p.refiner_prompt)
            extra_networks.activate_filtered(p, tags)
        result = denoise(p, text, tags, p.hr_second_pass_steps, seeds, latents=result)
        p.is_hr_pass = False
    extra_networks.deactivate(p)
    return result


def create_infotext(p, index=0):
    fields = {"Steps": p.steps, "Seed": p.seed + index, **p.extra_generation_params}
    return p.prompt + "\n" + ", ".join(f"{key}: {infotext.quote(value)}" for key, value in fields.items())


def process_images(p):
    saved = dict(shared.opts.data)
    shared.opts.data.update(p.override_settings)
    result = SimpleNamespace(images=[], infotexts=[])
    try:
        with torch.no_grad():
            for p.iteration in range(p.n_iter):  # noqa: B020
                first = p.seed + p.iteration * p.batch_size
                seeds = range(first, first + p.batch_size)
                result.images += process_batch(p, seeds)
                result.infotexts += [create_infotext(p, seed - p.seed) for seed in seeds]
    except InterruptError:
        pass  # and deactivate is never called
    finally:
        script_callbacks.fire("after_process", p)
        shared.opts.data = saved
    return result
