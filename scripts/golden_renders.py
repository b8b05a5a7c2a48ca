"""The requests whose pictures are goldens, and the pictures that they are given."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import ImageDraw
from PIL.Image import Image, new

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Request:
    """The tests read these settings back from renders.json."""

    prompt: str = "a red fox in the snow at dawn"
    seed: int = 42
    width: int = 80
    height: int = 64
    steps: int = 2
    # If not the model's default.
    guidance: float | None = None
    negative_prompt: str | None = None
    strength: float | None = None
    step_cache: float | None = None
    kind: str | None = None
    # With commas, as the flag takes them.
    sigmas: str | None = None
    shift: float | None = None
    control_mode: int | None = None
    control_scale: float | None = None
    control_start: float | None = None
    control_end: float | None = None
    # Names in INPUTS, by the flag that takes them.
    image: tuple[str, ...] | None = None
    reference: tuple[str, ...] | None = None
    mask: tuple[str, ...] | None = None
    control: tuple[str, ...] | None = None
    redux: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Render:
    """A diffusers folder, and the files that replace its networks, by their names in the pipeline."""

    folder: str | Path
    request: Request = Request()
    files: dict[str, str] = field(default_factory=dict)
    text_tokens: int = 512
    default_guidance: float = 1.0
    is_base: bool = False
    padding_side: str | None = None
    # The key in family_pipelines.BUILDERS of what makes another pipeline of the folder's.
    builder: str | None = None

    def but(self, **files: str) -> "Render":
        return replace(self, files=files)


def scene(size: tuple[int, int], background: str, left: str, right: str) -> Image:
    """An ellipse above and to the left of a rectangle, so that no flip or turn gives the same picture."""
    (width, height), picture = size, new("RGB", size, background)
    pen = ImageDraw.Draw(picture)
    pen.ellipse((2, 3, width // 2, height * 2 // 3), left)
    pen.rectangle((width // 2 + 3, height // 2 - 3, width - 6, height), right)
    return picture


# Only Kontext and Redux resample theirs, and filters differ a little between libraries. The mask's edges cut through tokens.
INPUTS = {
    "input-wide": scene((96, 64), "navy", "orange", "white"),
    "input-tall": scene((64, 80), "khaki", "green", "crimson"),
    "input-small": scene((48, 32), "teal", "yellow", "purple"),
    "input-mask": scene((48, 32), "black", "white", "white"),
    "input-odd": scene((75, 110), "maroon", "cyan", "gold"),
}

SMALL = Request(width=48, height=32)
# The capitals and the spaces are for CLIP's normaliser, and for T5, which has none.
FLUX1 = replace(SMALL, prompt="A red  Fox, in the snow at dawn")
LONG_PROMPT = " ".join(f"fox {number}" for number in range(140))

DEV1 = Render("dev1", FLUX1, default_guidance=3.5)
SCHNELL = Render("schnell", FLUX1, text_tokens=256, default_guidance=0.0)
BASE = Render("klein-4b", SMALL, default_guidance=4.0, is_base=True)
# The pipeline deletes the marker for a picture.
DEV2 = Render("dev2", replace(SMALL, prompt="a red fox[IMG] in the snow at dawn"), default_guidance=4.0)
BOTH = ("input-wide", "input-tall")
IMG2IMG = replace(FLUX1, steps=4, strength=0.6, image=("input-small",))
CONTROLLED = replace(FLUX1, control=("input-small",))
# Of four steps, it controls the second and the third.
WINDOW = replace(CONTROLLED, steps=4, control_mode=2, control_scale=0.8, control_start=0.25, control_end=0.8)

RENDERS = {
    "4b": Render("klein-4b"),
    "4b-q8": Render("klein-4b").but(transformer="models/flux2-klein-q8/flux-2-klein-4b-Q8_0.gguf"),
    "9b": Render("klein-9b"),
    "9b-q4": Render("klein-9b").but(
        transformer="models/flux2-klein-9b-q4/flux-2-klein-9b-Q4_K_M.gguf", text_encoder="files/qwen3-8b.gguf"
    ),
    # The accent is a combining one, which the tokenizer has to compose.
    "4b-portrait": Render("klein-4b", Request("cafe\u0301 at dawn,\n\u72d0 \U0001f98a", 2**64 - 1, 48, 112, 4)),
    "4b-long-prompt": Render("klein-4b", Request(LONG_PROMPT, steps=1)),
    "demo": Render(
        ROOT / "demo/model", Request("a yellow ring on a purple background", 5, 128, 128, 4), text_tokens=24
    ),
    "base": BASE,
    "base-negative": replace(BASE, request=replace(SMALL, guidance=2.5, negative_prompt="the red snow")),
    "dev2": DEV2,
    "dev2-right": replace(DEV2, request=replace(DEV2.request, guidance=2.0), padding_side="right"),
    "dev2-gguf": DEV2.but(transformer="models/flux2-dev-q8/flux2-dev-Q8_0.gguf", text_encoder="files/mistral.gguf"),
    "dev1": DEV1,
    "dev1-portrait": replace(DEV1, request=Request(LONG_PROMPT, 7, 32, 80, 3, guidance=2.0)),
    "dev1-q8": DEV1.but(transformer="models/flux-dev-q8/flux1-dev-Q8_0.gguf"),
    "dev1-t5-q4": DEV1.but(text_encoder_2="models/shared/t5-gguf/t5-v1_1-xxl-encoder-Q4_K_M.gguf"),
    "dev1-t5-fp8": DEV1.but(text_encoder_2="files/t5-fp8.safetensors"),
    "schnell": SCHNELL,
    "schnell-gguf": SCHNELL.but(transformer="models/flux-schnell-q4/flux1-schnell-Q4_1.gguf"),
    "4b-references": Render("klein-4b", replace(SMALL, reference=BOTH)),
    "base-reference": replace(BASE, request=replace(SMALL, reference=("input-tall",))),
    "dev2-references": replace(DEV2, request=replace(SMALL, image=BOTH)),
    "dev1-img2img": replace(DEV1, request=IMG2IMG),
    "dev1-mask": replace(DEV1, request=replace(IMG2IMG, mask=("input-mask",))),
    "dev1-cache-all": replace(DEV1, request=replace(FLUX1, steps=4, step_cache=1e6)),
    "dev1-cache-some": replace(DEV1, request=replace(FLUX1, steps=12, step_cache=0.5)),
    "dev1-cache-mask": replace(DEV1, request=replace(IMG2IMG, steps=6, mask=("input-mask",), step_cache=1e6)),
    "base-cache": replace(BASE, request=replace(SMALL, steps=3, reference=("input-tall",), step_cache=1e6)),
    "dev1-sigmas": replace(DEV1, request=replace(FLUX1, steps=3, sigmas="0.95,0.45,0.15", shift=4.0)),
    # The default guidance of each is that of Black Forest Labs' code.
    "kontext": Render("dev1", replace(FLUX1, reference=("input-odd",)), default_guidance=2.5, builder="kontext"),
    "kv": Render("klein-4b", replace(SMALL, kind="klein-kv", reference=BOTH), builder="kv"),
    "fill": Render(
        "dev1", replace(FLUX1, image=("input-small",), mask=("input-mask",)), default_guidance=30.0, builder="fill"
    ),
    "depth": Render("dev1", CONTROLLED, default_guidance=10.0, builder="depth"),
    "control-lora": Render("dev1", CONTROLLED, default_guidance=30.0, builder="control-lora"),
    "controlnet": replace(DEV1, request=WINDOW, builder="controlnet"),
    "redux": Render("dev1", replace(FLUX1, redux=("input-odd",)), default_guidance=2.5, builder="redux"),
} | {
    f"fp8-{name}": DEV1.but(transformer=f"files/fp8-{name}.safetensors")
    for name in ["cast", "e5m2", "scaled", "metadata", "comfy", "rows", "blocks"]
}
