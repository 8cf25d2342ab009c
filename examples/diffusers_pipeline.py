"""Compiles the denoiser of a PixArt pipeline, whose image attends to a padded prompt. Needs diffusers.

The model is small and has random weights, so the example downloads nothing and its result is noise.
"""

from typing import Any

import torch
from diffusers import AutoencoderKL, DDIMScheduler, PixArtSigmaPipeline, PixArtTransformer2DModel

import attnrewrite

TOKENS, WIDTH = 300, 64  # of the prompt's embedding


def main(size: int = 128, options: dict[str, Any] | None = None) -> tuple[attnrewrite.Report, float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    denoiser = PixArtTransformer2DModel(
        num_layers=2,
        num_attention_heads=4,
        attention_head_dim=32,
        cross_attention_dim=128,
        caption_channels=WIDTH,
        sample_size=size,
        use_additional_conditions=False,
    )
    pipe = PixArtSigmaPipeline(None, None, AutoencoderKL(), denoiser.eval(), DDIMScheduler()).to(device)
    prompt = {
        "prompt_embeds": torch.randn(1, TOKENS, WIDTH, device=device),
        "prompt_attention_mask": (torch.arange(TOKENS, device=device) < 20).long()[None],
        "negative_prompt": None,
    }

    def sample() -> torch.Tensor:
        settings = {"num_inference_steps": 2, "guidance_scale": 1.0, "use_resolution_binning": False}
        return pipe(**prompt, **settings, output_type="latent", generator=torch.Generator().manual_seed(0)).images

    eager = sample()
    pipe.transformer.compile(backend="attnrewrite", options=options)
    with attnrewrite.record() as report:
        latents = sample()
    error = ((latents - eager).norm() / eager.norm()).item()
    print(f"{report}\nrelative difference from eager: {error:.1e}")
    return report, error


if __name__ == "__main__":
    main()
