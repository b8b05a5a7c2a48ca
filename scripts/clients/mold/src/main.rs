//! Lists models and generates with the demo, through mold's client. scripts/check-clients runs it.

use mold_core::{GenerateRequest, MoldClient, SseProgressEvent};
use serde_json::json;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, url, key] = &Vec::from_iter(std::env::args())[..] else { return Err("usage: with-mold URL KEY".into()) };
    let client = MoldClient::with_api_key(url, key.clone());

    let models = client.list_models_extended().await?;
    let klein = models.iter().find(|model| model.info.name == "flux2-klein:q8").ok_or("Klein is not listed")?;
    let recipe = &klein.generation_profile.as_ref().ok_or("it has no profile")?.recipes[0];
    assert_eq!(recipe.capabilities.reference_images.as_ref().and_then(|references| references.max_count), Some(4));

    let fields = json!({"prompt": "a red circle", "model": "demo", "width": 128, "height": 128, "steps": 4, "seed": 7});
    let request: GenerateRequest = serde_json::from_value(fields)?;
    let image = client.generate(request.clone()).await?;
    assert!(image.seed_used == 7 && image.images[0].data.starts_with(b"\x89PNG"));

    let (tell, mut heard) = tokio::sync::mpsc::unbounded_channel();
    assert!(client.generate_stream(&request, tell).await?.images[0].data == image.images[0].data);
    let events = std::iter::from_fn(|| heard.try_recv().ok());
    assert_eq!(events.filter(|event| matches!(event, SseProgressEvent::DenoiseStep { .. })).count(), 4);

    let edit = GenerateRequest { edit_images: Some(vec![image.images[0].data.clone()]), ..request.clone() };
    assert!(client.generate(edit).await?.images[0].data != image.images[0].data);
    let absent = client.generate(GenerateRequest { model: "flux-krea:q4".into(), ..request }).await;
    assert!(absent.is_err_and(|error| MoldClient::is_model_not_found(&error)));

    assert_eq!(client.server_status().await?.models_loaded, ["demo"]);
    client.unload_model().await?;
    assert!(client.server_status().await?.models_loaded.is_empty());
    println!("mold's client lists {} models, generates, streams, edits and unloads", models.len());
    Ok(())
}
