//! `pull` and `rm` for the tags that add a ControlNet or Redux to FLUX.1 dev's files.

use crate::store::rm;
use crate::support::Run;
use crate::support::hub::{Hub, tree};

const DEV: &str = "flux-dev:q8";
const CONTROLNET: &str = "flux-controlnet:pro2";
const REDUX: &str = "flux-redux:q8";

fn pulled(hub: &Hub, tags: &[&str]) -> Run {
    let run = hub.pull(tags[0]).words(&tags[1..]).env("HF_TOKEN", "hf_test");
    run.run().succeeded();
    run
}

fn installed(run: &Run) -> Vec<String> {
    let list = Run::of(&["list"]).env("HOME", run.home()).json();
    let here = list.as_array().unwrap().iter().filter(|entry| entry["downloaded"] == true);
    here.map(|entry| entry["name"].as_str().unwrap().into()).collect()
}

#[test]
fn add_ons_share_devs_files_and_rm_keeps_them_until_their_last_user_goes() {
    let hub = Hub::new();
    let run = pulled(&hub, &[CONTROLNET, REDUX]);
    assert_eq!(hub.starts("flux1-dev-Q8_0.gguf"), [0]);
    assert_eq!(installed(&run), [DEV, CONTROLNET, REDUX]);

    let outcome = rm(&run, &[DEV]);
    assert!(outcome.paths().iter().all(|line| line.starts_with("kept ") && line.ends_with("needs it")), "{outcome}");
    assert_eq!(installed(&run), [DEV, CONTROLNET, REDUX]);
    rm(&run, &[REDUX]);
    assert_eq!(installed(&run), [DEV, CONTROLNET]);
    rm(&run, &[CONTROLNET]);
    assert_eq!(installed(&run), [DEV]);
    rm(&run, &[DEV]);
    assert_eq!(tree(&run.home()), [".mold/models"]);
}

#[test]
fn an_add_on_that_was_never_pulled_is_not_installed_and_keeps_nothing() {
    let run = pulled(&Hub::new(), &[DEV]);
    rm(&run, &[CONTROLNET]).assert_warns(&[CONTROLNET, "not installed"]);
    assert_eq!(installed(&run), [DEV]);
    rm(&run, &[DEV]);
    assert_eq!(tree(&run.home()), [".mold/models"]);
}

#[test]
fn reduxs_own_files_stay_for_its_other_tier() {
    let run = pulled(&Hub::new(), &[REDUX, "flux-redux:bf16"]);
    rm(&run, &[REDUX, DEV]);
    assert_eq!(installed(&run), ["flux-dev:bf16", "flux-redux:bf16"]);
}
