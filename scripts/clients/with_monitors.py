"""Checks /metrics with Prometheus' parser, and /openapi.json with a validator. scripts/check-clients runs it."""

import os
from typing import Any

import requests
from jsonschema import Draft202012Validator
from openapi_spec_validator import validate
from prometheus_client.parser import text_string_to_metric_families

URL = os.environ["FLUXCORE_URL"]
HEADERS = {"X-Api-Key": os.environ["FLUXCORE_API_KEY"]}
SMALL = {"prompt": "a red circle", "size": "64x64", "steps": 1, "seed": -1}


def check_body(document: dict[str, Any], described: dict[str, Any], body: Any) -> None:
    schema = described["content"]["application/json"]["schema"]
    Draft202012Validator({**schema, "components": document["components"]}).validate(body)


def call(document: dict[str, Any], method: str, route: str, body: Any = None, path: str = "") -> Any:
    """Returns the server's answer, once both it and the request are known to fit the document."""
    operation = document["paths"][route][method]
    if body is not None:
        check_body(document, operation["requestBody"], body)
    reply = requests.request(method, URL + (path or route), json=body, headers=HEADERS, timeout=60)
    check_body(document, operation["responses"][str(reply.status_code) if reply.ok else "default"], reply.json())
    return reply.json()


def main() -> None:
    document = requests.get(f"{URL}/openapi.json", headers=HEADERS, timeout=60).json()
    validate(document)
    batch = call(document, "post", "/api/generation-batches", {"client_batch_id": "check", "requests": [SMALL]})
    for route in ["/health", "/api/status", "/api/capabilities", "/api/models", "/api/queue", "/v1/models"]:
        call(document, "get", route)
    [drawn] = call(document, "post", "/v1/images/generations", {**SMALL, "response_format": "url"})["data"]
    assert call(document, "post", "/v1/images/edits", {**SMALL, "images": [{"image_url": drawn["url"]}]})["data"]
    assert call(document, "post", "/sdapi/v1/txt2img", {**SMALL, "cfg_scale": 7})["images"]
    for route in ["/api/generate", "/v1/images/generations"]:
        assert call(document, "post", route, {**SMALL, "model": "absent"})["error"]
    batch = call(document, "get", "/api/generation-batches/{id}", path=f"/api/generation-batches/{batch['id']}")
    name = batch["children"][0]["result"]["filename"]
    assert call(document, "get", "/api/gallery", path=f"/api/gallery?filename={name}")
    print(f"the OpenAPI document of {len(document['paths'])} paths is valid, and real answers fit it")

    text = requests.get(f"{URL}/metrics", headers=HEADERS, timeout=60).text
    families = {family.name: family for family in text_string_to_metric_families(text)}
    assert families["fluxcore_stage_duration_seconds"].type == "histogram"
    assert families["fluxcore_images"].samples[0].value >= 4
    print(f"prometheus_client reads {len(families)} families of metrics")


if __name__ == "__main__":
    main()
