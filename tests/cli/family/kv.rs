//! Klein KV computes its references' keys and values once, and the picture does not depend on that.

use serde_json::json;

use super::DEMO;
use crate::support::client::{Served, base64, server, small, small_run, with};
use crate::support::drawing::{noise, png, quarters};
use crate::support::{Picture, Render, Run};

fn kv(seed: u64) -> Run {
    small_run(seed).model(DEMO).set("--kind", "klein-kv")
}

#[test]
#[ignore = "needs the simulated GPU: run scripts/test"]
fn the_picture_is_the_same_with_the_keys_kept_streamed_or_computed_in_every_step() {
    // These are the smallest references whose keys take an allocation unit more.
    let reference = |run: Run, _| run.picture("--reference", "a.png", quarters(128, 128));
    let request = || (0..4).fold(kv(1), reference).set("--steps", "2");
    let on_gpu = || request().on_gpu("sm_89").set("--device-text-encoders", "cpu");
    let resident = on_gpu().render();
    assert!(resident.psnr(&request().render()) > 40.0);

    let streamed = || on_gpu().switch("--offload");
    let tighter = streamed().plan()["peak_bytes"].as_u64().unwrap() - 1;
    let recomputed = || streamed().set("--max-vram", format!("{tighter}B"));
    for (request, words) in [(&streamed as &dyn Fn() -> Run, "computed once"), (&recomputed, "computed in every step")]
    {
        let render = Render::new(request());
        assert!(render.outcome.stderr.contains(words), "{}", render.outcome);
        render.assert_peak_is_that_of(&request().plan());
        render.picture.assert_same_pixels(&resident);
    }
}

#[test]
fn a_server_draws_what_a_run_does_when_the_prompt_or_the_reference_changes() {
    let run = server().set("--model", DEMO).set("--kind", "klein-kv");
    let Served { client, .. } = &Served::start(&run);
    let (first, other) = (quarters(64, 64), noise(64, 64));
    for (prompt, reference) in [("a red circle", &first), ("a blue ring", &first), ("a blue ring", &other)] {
        let fields = json!({"prompt": prompt, "edit_images": [base64(&png(reference.clone()))]});
        let served = Picture::decode(client.generate(&with(small(1), fields)).image());
        served.assert_same_pixels(&kv(1).words(&[prompt]).picture("--reference", "a.png", reference.clone()).render());
    }
}
