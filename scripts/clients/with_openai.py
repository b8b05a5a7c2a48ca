"""Generates and edits with the demo model, through OpenAI's client. scripts/check-clients runs it."""

import base64
import io

import openai
from openai.types import ImagesResponse
from PIL import Image


def pictures(response: ImagesResponse) -> list[Image.Image]:
    return [Image.open(io.BytesIO(base64.b64decode(item.b64_json or ""))) for item in response.data or []]


def png(name: str, picture: Image.Image) -> tuple[str, bytes, str]:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return name, file.getvalue(), "image/png"


def background(picture: Image.Image, x: int) -> str:
    """The strongest colour near the top edge."""
    levels = picture.convert("RGB").crop((x, 2, x + 1, 3)).tobytes()
    return ["red", "green", "blue"][levels.index(max(levels))]


def main() -> None:
    client = openai.OpenAI(max_retries=0)
    assert "demo" in [model.id for model in client.models.list()]

    prompt = "a small red circle on a blue background"
    drawn = pictures(client.images.generate(model="demo", prompt=prompt, n=2, size="auto", extra_body={"seed": 1}))
    assert [(picture.size, background(picture, 2)) for picture in drawn] == [((128, 128), "blue")] * 2

    source, prompt = png("source.png", drawn[0]), "a small red circle on a green background"
    mask = Image.new("RGBA", (128, 128), "black")
    mask.paste((0, 0, 0, 0), (0, 0, 64, 128))
    edit = client.images.edit(
        model="demo", image=source, mask=png("m.png", mask), prompt=prompt, extra_body={"seed": 1}
    )
    [repainted] = pictures(edit)
    assert background(repainted, 125) == "blue" and repainted.tobytes() != drawn[0].tobytes()
    assert [picture.size for picture in pictures(client.images.edit(image=[source] * 2, prompt=prompt))] == [(128, 128)]

    unseeded = {"seed": -1, "steps": 1}
    wide = client.images.generate(model="dall-e-3", prompt=prompt, size="1792x1024", style="vivid", extra_body=unseeded)
    assert [picture.size for picture in pictures(wide)] == [(1792, 1024)]

    refusals = [
        (client.with_options(api_key="wrong"), "demo", prompt, openai.AuthenticationError),
        (client, "imagen-3", prompt, openai.NotFoundError),
        (client, "demo", "", openai.BadRequestError),
    ]
    for asker, model, text, expected in refusals:
        try:
            asker.images.generate(model=model, prompt=text)
        except expected:
            continue
        raise AssertionError(f"there was no {expected.__name__}")
    print(f"openai {openai.__version__} lists models, generates, edits and reads the errors")


if __name__ == "__main__":
    main()
