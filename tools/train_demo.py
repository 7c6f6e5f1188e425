"""Train the built-in model and its three adapters. Each stage runs for a given number of seconds.

python tools/train_demo.py emoji.png OUT --vae 48 --model 113 --lora 15 --lokr 21 --small-lokr 21 --compile
"""

import argparse
import random
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from captions import CLIP_TOKENS, T5_TOKENS, caption
from diffusers import AutoencoderKL, FluxPipeline
from emoji_data import STYLES, TILTS, read_strip
from fitting import adam, fit, muon_and_adam
from lokr import add_lokr, save_adapter, save_lokr
from networks import clip_pooled, new_pipeline, new_vae, save_pipeline, t5_states
from torch import Tensor, nn

CAPTIONS_PER_NAME = 96
LATENT_NOISE = 0.15  # The decoder learns to overlook this much of the transformer's error.


class Trainer:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.graph = self.device == "cuda" and not args.eager
        self.names, pictures = read_strip(args.data, self.device)
        self.pictures = {name: style(pictures) * 2 - 1 for name, style in STYLES.items()}
        self.folder = args.out / "tiny-flux"

    def pick(self, limit: int, count: int) -> Tensor:
        return torch.randint(limit, (count,), device=self.device)

    def vae(self, seconds: float) -> None:
        vae = new_vae().to(self.device)
        styled = torch.stack(list(self.pictures.values()))
        batch = max(1, self.args.batch // 10)

        def loss() -> Tensor:
            index = self.pick(styled.shape[1], batch)
            first, second = (styled[self.pick(len(styled), batch), index] for _ in range(2))
            # Some blends of two styles, as an adapter at part strength draws them.
            blend = (torch.rand(batch, 1, 1, 1, device=self.device) * 3 - 2).clamp(min=0)
            target = first.lerp(second, blend)
            latents = vae.encoder(target)[:, :16].float()
            noisy = latents + LATENT_NOISE * latents.std() * torch.randn_like(latents)
            error = vae.decoder(noisy).float() - target
            return error.abs().mean() + 4 * error.square().mean() + 1e-4 * latents.square().mean()

        fit(loss, muon_and_adam([vae], 0.012), seconds, self.graph)
        with torch.no_grad():
            # The variance half of the encoder was not trained: make it a small constant.
            vae.encoder.conv_out.weight[16:] = 0
            vae.encoder.conv_out.bias[16:] = -12
            latents = vae.encoder(styled[:, :: len(TILTS) * 4].flatten(0, 1))[:, :16]
        vae.register_to_config(shift_factor=latents.mean().item(), scaling_factor=1 / latents.std().item())
        vae.save_pretrained(self.folder / "vae")

    @torch.no_grad()
    def latents(self, vae: AutoencoderKL, style: str) -> Tensor:
        latents = torch.cat([vae.encoder(part)[:, :16] for part in self.pictures[style].split(128)])
        latents = (latents - vae.config.shift_factor) * vae.config.scaling_factor
        return FluxPipeline._pack_latents(latents, *latents.shape)

    def caption_ids(self, pipeline: FluxPipeline) -> list[Tensor]:
        """For CLIP and for T5, token ids of shape (names, captions, tokens)."""
        rng = random.Random(0)
        texts = [caption(n, self.names, rng) for n in self.names for _ in range(CAPTIONS_PER_NAME)]
        return [
            torch.tensor(
                tokenizer(texts, padding="max_length", max_length=length, truncation=True).input_ids,
                device=self.device,
            ).view(len(self.names), CAPTIONS_PER_NAME, length)
            for tokenizer, length in [(pipeline.tokenizer, CLIP_TOKENS), (pipeline.tokenizer_2, T5_TOKENS)]
        ]

    def padding_bias(self, ids: Tensor) -> Tensor:
        """Attention logits' offsets under which a few pads weigh as much as up to 512 of them.

        FLUX attends to its padding, and hosts pad to anything from no tokens to 512. All pads
        have the same state here, so adding log(n) to one's logit equals repeating it n times.
        """
        pads = ids == 0
        log_count = (torch.rand(len(ids), 1, device=self.device) * 9 - 2).clamp(max=6.24)
        return (pads * (log_count - pads.sum(1, keepdim=True).clamp(min=1).log()))[:, None, None]

    def flow_loss(self, pipeline: FluxPipeline, style: str, batch: int) -> Callable[[], Tensor]:
        latents = self.latents(pipeline.vae, style)
        clip_ids, t5_ids = self.caption_ids(pipeline)
        image_ids = FluxPipeline._prepare_latent_image_ids(1, 4, 4, self.device, torch.float32)
        text_ids = torch.zeros(T5_TOKENS, 3, device=self.device)
        # The transformer casts the timestep to its stream's type, and bf16 would round it.
        for embedder in (pipeline.transformer.x_embedder, pipeline.transformer.context_embedder):
            embedder.register_forward_hook(lambda _module, _inputs, output: output.float())

        def loss() -> Tensor:
            index = self.pick(len(latents), batch)
            text = index // len(TILTS), self.pick(CAPTIONS_PER_NAME, batch)
            clean, bias = latents[index], self.padding_bias(t5_ids[text])
            noise = torch.randn_like(clean)
            uniform = (0.02 + 1.05 * torch.rand(batch, device=self.device)).clamp(max=1)
            sigma = 2 * uniform / (1 + uniform)
            velocity = pipeline.transformer(
                hidden_states=clean.lerp(noise, sigma[:, None, None]),
                encoder_hidden_states=t5_states(pipeline.text_encoder_2, t5_ids[text], bias),
                pooled_projections=clip_pooled(pipeline.text_encoder, clip_ids[text]),
                timestep=sigma,
                img_ids=image_ids,
                txt_ids=text_ids,
                joint_attention_kwargs={"attention_mask": F.pad(bias, (0, len(image_ids)))},
            ).sample
            return F.mse_loss(velocity.float(), noise - clean)

        return loss

    def model(self, seconds: float) -> None:
        vae = AutoencoderKL.from_pretrained(self.folder / "vae", low_cpu_mem_usage=False)
        pipeline = new_pipeline(self.names, vae).to(self.device)
        if self.args.compile:
            pipeline.transformer.compile_repeated_blocks(dynamic=False)
        networks = [pipeline.transformer, pipeline.text_encoder, pipeline.text_encoder_2]
        loss = self.flow_loss(pipeline, "plain", self.args.batch)
        fit(loss, muon_and_adam(networks, 0.007), seconds, self.graph)
        save_pipeline(pipeline, self.folder)

    def frozen_pipeline(self) -> tuple[FluxPipeline, list[str]]:
        """The trained pipeline, and the layers that adapters change: every linear of its blocks."""
        pipeline = FluxPipeline.from_pretrained(self.folder, torch_dtype=torch.float32)
        for network in (pipeline.transformer, pipeline.text_encoder, pipeline.text_encoder_2):
            network.requires_grad_(False)
        layers = pipeline.transformer.named_modules()
        targets = [name for name, m in layers if isinstance(m, nn.Linear) and "blocks." in name]
        return pipeline.to(self.device), targets

    def adapter_path(self, style: str) -> Path:
        return self.args.out / "adapters" / f"{style}.safetensors"

    def lora(self, seconds: float) -> None:
        from peft import LoraConfig, get_peft_model_state_dict

        pipeline, targets = self.frozen_pipeline()
        pipeline.transformer.add_adapter(LoraConfig(r=16, lora_alpha=16, target_modules=targets))
        trained = [p for p in pipeline.transformer.parameters() if p.requires_grad]
        loss = self.flow_loss(pipeline, "gold", self.args.batch // 2)
        fit(loss, [adam(trained, 4e-3)], seconds, self.graph)
        tensors = get_peft_model_state_dict(pipeline.transformer)
        save_adapter({f"transformer.{key}": value for key, value in tensors.items()}, self.adapter_path("gold"))

    def lokr(self, seconds: float, style: str = "glow", lr: float = 6e-3, cap: float | None = None) -> None:
        pipeline, targets = self.frozen_pipeline()
        network = add_lokr(pipeline.transformer, targets, factor=4, cap=cap)
        loss = self.flow_loss(pipeline, style, self.args.batch // 2)
        fit(loss, [adam(list(network.parameters()), lr)], seconds, self.graph)
        save_lokr(network, self.adapter_path(style))

    def small_lokr(self, seconds: float) -> None:
        self.lokr(seconds, "dusk", lr=3e-3, cap=0.03)


def main() -> None:
    stages = ("vae", "model", "lora", "lokr", "small_lokr")
    parser = argparse.ArgumentParser(description="Train the built-in model and its adapters.")
    parser.add_argument("data", type=Path, help="the PNG that emoji_data.py wrote")
    parser.add_argument("out", type=Path, help="gets tiny-flux/ and adapters/")
    for stage in stages:
        parser.add_argument(f"--{stage.replace('_', '-')}", type=float, metavar="SECONDS", help="run this stage")
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--compile", action="store_true", help="compile the transformer's blocks")
    parser.add_argument("--eager", action="store_true", help="do without CUDA graphs")
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    torch.backends.cuda.enable_cudnn_sdp(False)  # Its plans take long to build for so short a run.
    trainer = Trainer(args)
    for stage in stages:
        if seconds := getattr(args, stage):
            print(f"== {stage}", flush=True)
            getattr(trainer, stage)(seconds)


if __name__ == "__main__":
    main()
