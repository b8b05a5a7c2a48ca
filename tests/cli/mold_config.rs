//! The settings in mold's `config.toml` and `mold.db`.

use std::fs;

use serde_json::{Value, json};

use crate::support::client::{Served, server};
use crate::support::drawing::quarters;
use crate::support::hub::{Hub, KLEIN, TRANSFORMER, put, tree};
use crate::support::{Picture, Run};
use crate::tiny::adapter::{Adapter, Kind};
use crate::tiny::dialect::KOHYA;
use crate::tiny::{self, KLEIN_4B};

fn configured(run: Run, config: &str) -> Run {
    put(&run.home().join(".mold/config.toml"), config.replace("TINY", tiny::root().to_str().unwrap()));
    run
}

fn unsized_run() -> Run {
    Run::quick().no_model().unset("--width").unset("--height").unset("--steps")
}

fn recorded<const N: usize>(run: Run, keys: [&str; N]) -> Value {
    let parameters = run.render().parameters();
    keys.iter().map(|&key| parameters[key].clone()).collect()
}

const KLEIN_CONFIG: &str = r#"
default_model = "flux2-klein"
models_dir = "TINY/models"
default_width = 64
default_height = 16
default_steps = 9
default_negative_prompt = "blurry"
[models.flux2-klein]
default_height = 32
default_steps = 2
[models.sdxl-turbo]
default_steps = 150
"#;

#[test]
fn the_config_comes_below_flags_and_variables() {
    let (run, keys) = (|| configured(unsized_run(), KLEIN_CONFIG), ["model", "width", "height", "steps"]);
    assert_eq!(recorded(run(), keys), json!([KLEIN, 64, 32, 2]));
    assert_eq!(recorded(run().set("--width", "48").env("FLUXCORE_STEPS", "1"), keys), json!([KLEIN, 48, 32, 1]));
    assert_eq!(recorded(run().env("MOLD_DEFAULT_MODEL", "demo"), keys), json!(["demo", 64, 16, 9]));
    assert_eq!(run().model(KLEIN).set("--vram", "24GB").plan()["width"], 64);
    run().env("MOLD_MODELS_DIR", "absent").assert_refused(&["absent/flux2-klein-q8"]);
    assert_eq!(recorded(run().model("demo").switch("--no-config").set("--steps", "1"), ["width"]), json!([128]));
    // Klein follows no negative prompt, and the user gave none for it.
    let outcome = run().run();
    outcome.assert_warns_only_of_the_size();
    assert!(outcome.stderr.contains("--width 64 --height 32 --steps 2"), "{outcome}");
}

#[test]
fn a_picture_still_gives_its_size() {
    let run = configured(unsized_run(), KLEIN_CONFIG).picture("--image", "a.png", quarters(96, 80));
    assert_eq!(run.render().size, (96, 80));
}

#[test]
fn what_mold_writes_into_every_config_is_nobodys_choice() {
    let config = r#"
        default_model = "sdxl-turbo"
        default_width = 768
        default_height = 768
        default_steps = 4
        [models."flux-dev:q8"]
        description = "as an old mold pull wrote it"
        default_steps = 3
    "#;
    let plan = |run: Run| run.set("--vram", "24GB").plan();
    for model in ["flux-dev:q8", tiny::path("dev1").to_str().unwrap()] {
        let [with, without] = [configured(unsized_run(), config), unsized_run()].map(|run| plan(run.model(model)));
        assert_eq!([&with["width"], &with["steps"]], [&without["width"], &without["steps"]]);
    }
    let run = configured(Run::quick().no_model(), config).set("--models-dir", tiny::path("models"));
    assert_eq!(recorded(run, ["model"]), json!([KLEIN]));
}

#[test]
fn a_models_lora_applies_to_run_batch_and_serve_unless_another_is_named() {
    let with_lora = |run: Run| {
        put(&run.home().join("ink.safetensors"), Adapter::new(&KLEIN_4B.transformer.bfl(), Kind::Lora, KOHYA).file());
        configured(
            run,
            &KLEIN_CONFIG
                .replace("default_steps = 2", "default_steps = 2\nlora = '~/ink.safetensors'\nlora_scale = 0.5"),
        )
    };
    let picture = with_lora(unsized_run()).render();
    assert_eq!(picture.parameters()["loras"], json!([{"name": "ink.safetensors", "scale": 0.5}]));
    let other = Adapter::new(&KLEIN_4B.transformer.bfl(), Kind::Loha, KOHYA).file();
    let own = with_lora(unsized_run()).file("--lora", "oil.safetensors", other);
    assert_eq!(recorded(own, ["loras"]), json!([[{"name": "oil.safetensors", "scale": 1.0}]]));

    let job = json!({"prompt": "a red fox", "seed": 7});
    let serving = with_lora(server().unset("--model"));
    let Served { client, .. } = &Served::start(&serving);
    assert!(client.generate(&job).image() == picture.bytes);
    let demo = Picture::decode(client.generate(&json!({"prompt": "a ring", "model": "demo", "steps": 1})).image());
    assert_eq!(demo.parameters()["loras"], Value::Null);

    let batch = with_lora(Run::of(&["batch", "-"]).set("--device", "cpu").set("--out-dir", "out"));
    let batch = batch.stdin(r#"{"prompt": "a red fox", "seed": 7, "name": "fox"}"#);
    batch.run().succeeded();
    assert!(fs::read(batch.work("out/fox.png")).unwrap() == picture.bytes);
}

#[test]
fn a_model_of_the_users_own_runs_by_its_name_with_its_files() {
    let config = r#"
        [models.mine]
        family = "flux2"
        transformer = "TINY/files/transformer-bf16.safetensors"
        vae = "TINY/klein-4b/vae"
        text_encoder_files = ["TINY/klein-4b/text_encoder"]
        text_tokenizer = "TINY/klein-4b/tokenizer/tokenizer.json"
        default_steps = 1
    "#;
    configured(Run::quick().model("mine").unset("--steps"), config).render().assert_same_pixels(&Run::quick().render());
    let for_tag = config.replace("[models.mine]", r#"[models."flux2-klein:bf16"]"#);
    configured(Run::quick().model("flux2-klein:bf16"), &for_tag).render().assert_same_pixels(&Run::quick().render());
}

#[test]
fn a_guided_model_follows_the_configs_negative_prompt_unless_it_is_turned_off() {
    let run = || configured(Run::quick().set("--kind", "klein-base"), "default_negative_prompt = 'blurry'");
    assert_eq!(recorded(run(), ["negative_prompt"]), json!(["blurry"]));
    assert_eq!(recorded(run().switch("--no-negative"), ["negative_prompt"]), json!([""]));
}

#[test]
fn downloads_go_to_the_configs_folder_and_the_usual_one_is_still_searched() {
    let hub = Hub::new();
    let run = configured(hub.pull(KLEIN), "models_dir = '~/big'");
    run.run().succeeded();
    assert!(run.home().join("big").join(TRANSFORMER).is_file());
    fs::rename(run.home().join("big"), run.home().join(".mold/models")).unwrap();
    run.run().succeeded();
    assert_eq!(hub.starts(TRANSFORMER).len(), 1);
}

#[test]
fn a_prompt_that_the_config_keeps_out_of_files_stays_out() {
    let run = configured(Run::quick(), "\u{feff}embed_metadata = false\r\n");
    assert!(run.render().latin1_text.is_empty());
    assert_eq!(run.env("MOLD_EMBED_METADATA", "1").render().text("mold:prompt"), "a red fox");
}

#[test]
fn a_server_that_would_pass_over_the_configs_encoder_variant_refuses_the_run() {
    let serving = server().set("--model", tiny::path("klein-4b"));
    let served = Served::start(&serving);
    let remote = |config| configured(Run::quick(), config).set("--host", served.client.address());
    remote("qwen3_variant = 'q8'").assert_refused(&["--qwen3-variant", "config"]);
    remote("qwen3_variant = 'q8'").switch("--no-config").render();
    remote("qwen3_variant = 'auto'").render();
}

#[test]
fn a_broken_config_is_refused_without_showing_its_line() {
    let run = || configured(Run::quick(), "embed_metadata = false\napi_key = \"secret\n");
    run().assert_refused(&["config.toml", "line 2", "--no-config"]);
    assert!(!run().run().stderr.contains("secret"));
    run().switch("--no-config").render();
    run().switch("--help").run().succeeded();
    configured(Run::quick(), "default_width = 'wide'").assert_refused(&["config.toml", "line 1"]);
}

#[test]
fn expansion_that_the_config_turns_on_needs_an_endpoint() {
    let run = || configured(Run::quick(), "[expand]\nenabled = true\nbackend = 'local'");
    run().assert_refused(&["--expand-url", "--no-expand"]);
    run().switch("--no-expand").render();
    run().env("MOLD_EXPAND", "0").render();
}

#[test]
fn the_database_wins_over_the_file_and_is_left_as_it_was() {
    let run = configured(unsized_run(), KLEIN_CONFIG);
    let home = run.home().join(".mold");
    let database = rusqlite::Connection::open(home.join("mold.db")).unwrap();
    let tables = "PRAGMA journal_mode = WAL;
        CREATE TABLE settings (profile, key, value);
        CREATE TABLE model_prefs (profile, model, width, height, steps, guidance, lora_path, lora_scale, last_negative);
        INSERT INTO settings VALUES ('default', 'generate.embed_metadata', '0'), ('wide', 'generate.default_width', '80');
        INSERT INTO model_prefs (profile, model, height) VALUES ('default', 'flux2-klein:q8', 48);";
    database.execute_batch(tables).unwrap();
    let check = |run: &Run| {
        let (before, picture) = (tree(&home), run.render());
        assert_eq!((picture.size, picture.latin1_text.len(), tree(&home)), ((64, 48), 0, before));
    };
    // While mold runs, its changes are in a log beside the file.
    check(&run);
    drop(database);
    check(&run);
    let run = run.env("MOLD_PROFILE", "wide");
    assert_eq!(run.render().size, (80, 32));
    fs::write(home.join("mold.db"), "not a database").unwrap();
    run.assert_refused(&["mold.db", "--no-config"]);
    run.env("MOLD_DB_DISABLE", "1").render();
}
