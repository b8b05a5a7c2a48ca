//! Lists models and generates with the demo, through mold's client. scripts/check-clients runs it.

use mold_core::durable_generation::canonical_generation_observed;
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

    // `mold run --batch` takes this path.
    let batch = [7, 8].map(|seed| GenerateRequest { seed: Some(seed), ..request.clone() });
    let report = canonical_generation_observed(&client, &batch, Some(&drop)).await?;
    assert!(report.failures.is_empty() && report.outcomes.len() == 2, "{:?}", report.failures);
    let first = &report.outcomes[0].child;
    let name = first.result.as_ref().and_then(|result| result.filename.clone()).ok_or("there is no file")?;
    assert!(client.get_gallery_image(&name).await? == image.images[0].data);
    let metadata = client.gallery_item(&name).await?.ok_or("the file is not listed")?.metadata;
    assert_eq!((metadata.seed, metadata.job_id.as_ref()), (7, Some(&first.job_id)));

    let slow = GenerateRequest { width: 1024, height: 1024, steps: 100, ..request.clone() };
    let cancel = async {
        let job = loop {
            if let Some(job) = client.list_queue().await?.entries.into_iter().find(|job| job.state == "running") {
                break job;
            }
        };
        assert!(client.queue_job(&job.id).await?.is_some() && client.queue_job_progress(&job.id).await?.is_some());
        client.cancel_queue_job(&job.id).await
    };
    let (cancelled, outcome) = tokio::join!(client.generate(slow), cancel);
    outcome?;
    assert!(cancelled.is_err() && client.list_queue().await?.entries.is_empty());
    assert!(!client.server_capabilities().await?.expand.ok_or("expansion is not described")?.configured);

    let absent = client.generate(GenerateRequest { model: "flux-krea:q4".into(), ..request }).await;
    assert!(absent.is_err_and(|error| MoldClient::is_model_not_found(&error)));

    assert_eq!(client.server_status().await?.models_loaded, ["demo"]);
    client.unload_model().await?;
    assert!(client.server_status().await?.models_loaded.is_empty());
    println!("mold's client lists {} models, renders, streams, batches, cancels and unloads", models.len());
    Ok(())
}
