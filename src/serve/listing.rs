//! The lists of models, with what each takes, and of LoRAs.

use axum::Json;
use axum::extract::{Path, State};
use axum::http::Uri;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Server;
use super::failure::Failure;
use super::registry::{ServedLora, ServedModel};
use super::server::Shared;
use super::throttle::run_blocking;
use crate::engine::resolve::settings::{GUIDANCE, STEPS};
use crate::flux::models::{Guidance, demo};
use crate::flux::nn::TOKEN_PIXELS;
use crate::store::Capabilities;
use crate::{Control, Lora};

/// Lists every tag, as mold does, whether or not it is installed. mold's client needs a number for each size, so
/// those count only the files whose size is known.
pub async fn for_mold(State(server): Shared) -> Result<Json<Value>, Failure> {
    let list = move || server.registry.models().iter().map(|served| described(&server, served)).collect();
    run_blocking(move || Ok(Json(list()))).await
}

pub async fn for_openai(State(server): Shared) -> Result<Json<Value>, Failure> {
    run_blocking(move || {
        let installed = server.registry.models().into_iter().filter(|served| served.is_installed);
        Ok(Json(json!({"object": "list", "data": Vec::from_iter(installed.map(named))})))
    })
    .await
}

pub async fn one_for_openai(State(server): Shared, Path(name): Path<String>) -> Result<Json<Value>, Failure> {
    run_blocking(move || server.registry.find(Some(&name)).map(named).map(Json)).await
}

/// Lists the LoRAs that requests may name, as mold does. With `?model=`, it leaves out those for other families.
pub async fn loras(State(server): Shared, uri: Uri) -> Result<Json<Value>, Failure> {
    run_blocking(move || {
        let mut query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let model = query.find(|(key, value)| key == "model" && !value.is_empty()).map(|(_, value)| value);
        let family = server.registry.family(model.as_deref())?;
        let listed =
            server.registry.loras()?.into_iter().filter_map(|ServedLora { path, families, bytes, modified }| {
                let fits = families.is_empty() || families.iter().any(|own| own == family);
                let family = if fits { family } else { families.first().filter(|_| model.is_none())? };
                let name = std::path::Path::new(&path).file_stem()?.to_str()?;
                Some(json!({
                    "id": path, "name": name, "family": family, "author": null, "path": path, "trained_words": [],
                    "size_bytes": bytes, "thumbnail_url": null, "added_at": modified,
                }))
            });
        Ok(Json(listed.collect()))
    })
    .await
}

fn named(served: ServedModel) -> Value {
    json!({"id": served.name, "object": "model", "created": 0, "owned_by": "fluxcore"})
}

fn sizes(served: &ServedModel) -> &'static [[u32; 2]] {
    if served.name == demo::NAME { &[[demo::SIDE; 2]] } else { served.model.kind.profile().recommended_sizes }
}

fn described(server: &Server, served: &ServedModel) -> Value {
    let ServedModel { name, model, is_installed, tag, add_on, .. } = served;
    let (profile, sizes) = (model.kind.profile(), sizes(served));
    let workers = Vec::from_iter(server.pool.statuses().into_iter().filter(|own| own.model.as_ref() == Some(name)));
    let [size, remaining] = tag.as_ref().map_or([0; 2], |(_, entry)| entry.known_bytes);
    let repo = tag.as_ref().and_then(|(tag, _)| tag.components().next()).map_or("", |(_, own)| &own.files[0].repo);
    let description = match tag {
        Some(_) => model.description.clone(),
        None if name == demo::NAME => "A tiny built-in model for smoke tests".into(),
        None => format!("{} from the server's own files", model.kind),
    };
    let recipe = recipe(served, server.registry.has_loras());
    json!({
        "name": name,
        "family": profile.family,
        "description": description,
        "hf_repo": repo,
        "size_gb": size as f64 / f64::from(1 << 30),
        "has_all_sizes": tag.as_ref().is_none_or(|(_, entry)| entry.size_bytes.is_some()),
        "kind": model.kind,
        "capabilities": Capabilities::new(model.kind, *add_on),
        "downloaded": is_installed,
        "disk_usage_bytes": size.saturating_sub(remaining),
        "remaining_download_bytes": remaining,
        "is_loaded": !workers.is_empty(),
        "last_used": workers.iter().filter_map(|own| own.last_used_unix_ms).max().map(|time| time / 1000),
        "default_steps": model.steps,
        "default_guidance": model.guidance,
        "default_width": sizes[0][0],
        "default_height": sizes[0][1],
        "max_pixels": profile.max_pixels,
        "dimension_alignment": TOKEN_PIXELS,
        "recommended_dimensions": Vec::from_iter(sizes.iter().map(|[width, height]| json!({"width": width, "height": height}))),
        "generation_profile": {
            "schema_version": 1,
            "profile_id": name,
            "profile_hash": format!("{:x}", Sha256::digest(recipe.to_string())),
            "default_recipe_id": "default",
            "recipes": [recipe],
        },
    })
}

fn mode(is_adjustable: bool) -> &'static str {
    if is_adjustable { "adjustable" } else { "hidden" }
}

/// Describes a model's settings in the form that mold's API calls a recipe.
fn recipe(served: &ServedModel, has_loras: bool) -> Value {
    let (model, profile, sizes) = (served.model, served.model.kind.profile(), sizes(served));
    let mut groups = Vec::<(String, Vec<Value>)>::new();
    for &[width, height] in sizes {
        let divisor = (1..=height).rfind(|n| width % n == 0 && height % n == 0).unwrap_or(1);
        let aspect = format!("{}:{}", width / divisor, height / divisor);
        let preset =
            json!({"id": format!("{width}x{height}"), "width": width, "height": height, "tier": "recommended"});
        match groups.iter_mut().find(|(known, _)| *known == aspect) {
            Some((_, presets)) => presets.push(preset),
            None => groups.push((aspect, vec![preset])),
        }
    }
    let groups = groups.into_iter().map(|(aspect, presets)| json!({"id": aspect, "label": aspect, "presets": presets}));
    let guidance_mode = if profile.guidance == Guidance::Ignored { "fixed" } else { "adjustable" };
    json!({
        "id": "default",
        "label": "Default",
        "request_selector": {},
        "defaults": {"width": sizes[0][0], "height": sizes[0][1], "steps": model.steps, "guidance": model.guidance},
        "resolution": {
            "domain": "dynamic", "alignment": TOKEN_PIXELS, "min_width": TOKEN_PIXELS, "min_height": TOKEN_PIXELS,
            "max_pixels": profile.max_pixels, "max_axis_pixels": profile.max_side, "aspect_groups": Vec::from_iter(groups),
        },
        "steps": {"default": model.steps, "min": STEPS.start(), "max": STEPS.end(), "step": 1, "mode": "adjustable"},
        "guidance": {"default": model.guidance, "min": GUIDANCE.start(), "max": GUIDANCE.end(), "step": 0.1, "mode": guidance_mode},
        "capabilities": capabilities(served, has_loras),
    })
}

fn capabilities(ServedModel { model, add_on, .. }: &ServedModel, has_loras: bool) -> Value {
    let (profile, needs) = (model.kind.profile(), Capabilities::new(model.kind, *add_on).needs);
    let feature = |is_there| json!({"mode": mode(is_there), "required": false});
    let is_guided = profile.guidance != Guidance::Ignored;
    let has_negative = profile.guidance == Guidance::ClassifierFree;
    let has_references = profile.max_references > 0;
    let mut references = json!({
        "mode": mode(has_references), "required": false, "max_count": profile.max_references, "primary_is_target": false,
        "source_relation": if has_references && profile.source_image { "exclusive" } else { "replaces" },
    });
    if has_references {
        let [single, multi] = profile.max_reference_pixels;
        (references["max_pixels_single"], references["max_pixels_multi"]) = (single.into(), multi.into());
    } else {
        references["reason"] = format!("{} takes no references", model.kind).into();
    }
    json!({
        "guidance": {"adjustable": is_guided, "supports_negative_prompt": has_negative, "fixed_scale": (!is_guided).then_some(model.guidance)},
        "negative_prompt": feature(has_negative),
        "mask": {"mode": mode(profile.source_image), "required": needs.contains(&"mask_image")},
        "supports_strength": profile.source_image,
        "reference_images": references,
        "supports_lora": has_loras,
        "lora": {"mode": mode(has_loras), "max_count": if has_loras { Lora::MAX_COUNT } else { 0 }},
        "output": {"default_format": "png", "formats": ["png", "jpeg", "webp"], "audio_requires_mp4": false},
        "supports_controlnet": profile.add_ons,
        "controlnet": {"mode": mode(profile.add_ons), "max_count": if profile.add_ons { Control::MAX_COUNT } else { 0 }},
        // mold's own client needs these too.
        "supports_sequence": false, "supports_extend": false, "supports_audio": false,
        "source_video": feature(false), "keyframes": feature(false), "audio": feature(false),
        "wan_recipe": {"mode": "hidden", "supports_distill_strength": false, "supports_first_last_frame": false},
    })
}
