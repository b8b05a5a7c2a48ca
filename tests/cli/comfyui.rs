//! ComfyUI's and Forge's folders as the models folder.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::from_image::from;
use crate::support::client::{Served, server};
use crate::support::hub::{Hub, put, tree};
use crate::support::{Picture, Run};
use crate::tiny::adapter::{Adapter, Kind};
use crate::tiny::containers::safetensors;
use crate::tiny::dialect::KOHYA;
use crate::tiny::flux1::t5;
use crate::tiny::tensor::{Checkpoint, Tensor};
use crate::tiny::{self, KLEIN_4B, vae};

const KLEIN: &str = "files/transformer-bf16.safetensors";
const QWEN3: &str = "files/qwen3-4b.safetensors";
const FLUX2_VAE: &str = "files/vae-f32-bfl.safetensors";
const DEV: &str = "models/flux-dev-bf16/flux1-dev.safetensors";
const FLUX1_PARTS: [(&str, &str); 3] = [
    ("clip/t5xxl_fp16.safetensors", "models/shared/flux/t5xxl_fp16.safetensors"),
    ("clip/clip_l.safetensors", "models/shared/flux/clip_l.safetensors"),
    ("vae/ae.safetensors", "models/shared/flux/ae.safetensors"),
];

/// A program's folder, with `models` inside.
struct Install(tempfile::TempDir);

impl Install {
    /// Each pair is a path in `models`, and the tiny file that it links to.
    fn new(files: &[(&str, &str)]) -> Self {
        let install = Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        files.iter().for_each(|(name, file)| install.link(name, tiny::path(file)));
        install
    }

    fn klein() -> Self {
        Self::new(&[
            ("diffusion_models/flux/my-klein.safetensors", KLEIN),
            ("text_encoders/qwen_3_4b.safetensors", QWEN3),
            ("vae/flux2-vae.safetensors", FLUX2_VAE),
        ])
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join("models").join(name)
    }

    fn link(&self, name: &str, to: impl AsRef<Path>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        symlink(to, self.path(name)).unwrap();
    }

    /// Adds FLUX.1's tokenizers where the program's own source has them.
    fn with_tokenizers(self, clip: &str, t5: &str) -> Self {
        self.link(&format!("../{clip}"), tiny::path("dev1/tokenizer"));
        self.link(&format!("../{t5}"), tiny::path("dev1/tokenizer_2"));
        self
    }

    fn with_comfyuis_tokenizers(self) -> Self {
        self.with_tokenizers("comfy/sd1_tokenizer", "comfy/text_encoders/t5_tokenizer")
    }

    fn under(&self, run: Run) -> Run {
        run.set("--models-dir", self.path(""))
    }

    fn run(&self, model: &str) -> Run {
        self.under(Run::quick().model(model))
    }

    fn run_klein(&self, model: &str) -> Run {
        with_tokenizer(self.run(model))
    }

    fn list(&self) -> Vec<Value> {
        self.under(Run::of(&["list"])).json().as_array().unwrap().clone()
    }
}

fn with_tokenizer(run: Run) -> Run {
    run.set("--tokenizer", tiny::path("klein-4b/tokenizer/tokenizer.json"))
}

fn named<'a>(rows: &'a [Value], name: &str) -> &'a Value {
    rows.iter().find(|row| row["name"] == name).unwrap_or_else(|| panic!("{name} is not listed"))
}

/// Returns a file with the same tensors and other values, as another model's or a fine-tune's is.
fn twin(mut network: Checkpoint) -> Vec<u8> {
    network.values_mut().for_each(|tensor| *tensor = Tensor::filled(&tensor.shape, 0.01));
    safetensors(&network)
}

fn stub(names: &[&str]) -> Vec<u8> {
    safetensors(&Checkpoint::from_iter(names.iter().map(|name| (name.to_string(), Tensor::filled(&[4, 4], 0.0)))))
}

#[test]
fn a_model_goes_by_any_ending_of_its_path_and_takes_the_encoder_and_the_vae_that_fit() {
    let install = Install::klein();
    install.link("text_encoders/Qwen3-8B-Q6_K.gguf", tiny::path("files/qwen3-8b.gguf"));
    install.link("text_encoders/qwen3.safetensors", tiny::flux3::path("klein/text_encoder/model.safetensors"));
    install.link("text_encoders/mistral.gguf", tiny::path("files/mistral.gguf"));
    install.link("vae/ae.safetensors", tiny::path(FLUX1_PARTS[2].1));
    for name in ["Qwen3-4B-Instruct-2507", "qwen_3_4b_uncensored"] {
        put(&install.path(&format!("text_encoders/{name}.safetensors")), twin(KLEIN_4B.encoder.transformers()));
    }
    let (picture, outcome) = install.run_klein("my-klein").render_with_outcome();
    picture.assert_same_pixels(&Run::quick().render());
    let (parameters, encoder) = (picture.parameters(), "qwen_3_4b.safetensors");
    assert_eq!(parameters["model"], "my-klein.safetensors");
    assert_eq!(
        parameters["replaced"],
        json!({"text_encoder": encoder, "vae": "flux2-vae.safetensors", "tokenizer": "tokenizer.json"})
    );
    for path in ["diffusion_models/flux/my-klein", "text_encoders/qwen_3_4b", "vae/flux2-vae"] {
        assert!(outcome.stderr.contains(path), "{outcome}");
    }
    for name in [r"flux\my-klein.safetensors", "diffusion_models/flux/MY-KLEIN"] {
        assert!(install.run_klein(name).render().bytes == picture.bytes, "{name}");
    }
    let info = with_tokenizer(install.under(Run::of(&["info"]).model("my-klein"))).json();
    assert!(info["loads"] == true && info["downloaded"] == true, "{info}");
    let plan = |run: Run| run.set("--vram", "24GB").plan()["peak_bytes"].take();
    assert_eq!(plan(install.run("my-klein")), plan(Run::quick()));
}

#[test]
fn flux1_needs_no_flag_in_either_programs_layout() {
    let expected = Run::quick().tag("flux-dev:bf16").render();
    let comfyui = Install::new(&FLUX1_PARTS).with_comfyuis_tokenizers();
    comfyui.link("unet/mine.sft", tiny::path(DEV));
    comfyui.link("clip/t5xxl_fp8_e4m3fn.safetensors", tiny::path("files/t5-fp8.safetensors"));
    let mut umt5 = t5::transformers();
    umt5.insert(
        "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight".into(),
        Tensor::filled(&[32, 2], 0.0),
    );
    put(&comfyui.path("clip/t5.safetensors"), twin(umt5));
    put(&comfyui.path("vae/sd3/ae.safetensors"), twin(vae::FLUX1.bfl()));
    comfyui.run("mine").render().assert_same_pixels(&expected);

    let shipped = "backend/huggingface/black-forest-labs/FLUX.1-dev";
    let forge = Install::new(&[("Stable-diffusion/whole.safetensors", "files/dev1-all-in-one.safetensors")]);
    let forge = forge.with_tokenizers(&format!("{shipped}/tokenizer"), &format!("{shipped}/tokenizer_2"));
    put(&forge.path("VAE/ae.safetensors"), twin(vae::FLUX1.bfl()));
    let picture = forge.run("whole").render();
    assert!(picture.psnr(&expected) > 40.0 && picture.parameters()["replaced"]["vae"].is_null());
}

#[test]
fn a_vae_that_may_be_another_models_is_not_used_and_an_encoder_that_may_be_a_fine_tune_has_a_warning() {
    let install = Install::new(&FLUX1_PARTS[..2]).with_comfyuis_tokenizers();
    install.link("unet/mine.safetensors", tiny::path(DEV));
    install.link("vae/diffusion_pytorch_model.safetensors", tiny::path(FLUX1_PARTS[2].1));
    let outcome = install.run("mine").run();
    outcome.assert_error(2, &["ae.safetensors", "--vae"]);
    outcome.assert_warns(&["passed over vae/diffusion_pytorch_model.safetensors", "--vae"]);

    let install = Install::klein();
    fs::rename(install.path("text_encoders/qwen_3_4b.safetensors"), install.path("text_encoders/a.safetensors"))
        .unwrap();
    install.run_klein("my-klein").run().succeeded().assert_warns(&["a.safetensors", "--text-encoder"]);
    put(&install.path("text_encoders/b.safetensors"), twin(KLEIN_4B.encoder.transformers()));
    let outcome = install.run_klein("my-klein").run();
    outcome.assert_error(2, &["--text-encoder"]);
    outcome.assert_warns(&["text_encoders/a.safetensors, text_encoders/b.safetensors"]);
}

#[test]
fn a_name_that_is_ambiguous_or_another_models_is_refused() {
    let install = Install::klein();
    install.link("unet/old/my-klein.safetensors", tiny::path("files/transformer-f16-prefixed.safetensors"));
    install.link("unet/portrait.safetensors", tiny::path(KLEIN));
    put(&install.path("checkpoints/juggernaut.safetensors"), stub(&["model.diffusion_model.label_emb.0.weight"]));
    let choices = ["diffusion_models/flux/my-klein.safetensors", "unet/old/my-klein.safetensors"];
    install.run_klein("my-klein").assert_refused(&choices);
    assert_eq!(install.run_klein("old/my-klein").render().parameters()["model"], "old/my-klein.safetensors");
    install.run_klein("juggernaut").assert_refused(&["juggernaut.safetensors", "SDXL"]);
    install.run_klein("portrait").words(&["of", "a", "fox"]).assert_refused(&["portrait.safetensors", "quotes"]);
}

#[test]
fn list_shows_what_flux_can_use_past_loops_and_unreadable_files() {
    let install = Install::klein();
    install.link("checkpoints/whole.safetensors", tiny::path("files/dev1-all-in-one.safetensors"));
    install.link("clip/Qwen3-4B", tiny::path("klein-4b/text_encoder"));
    for (name, to) in
        [("unet", "diffusion_models"), ("vae/again", "."), ("vae/up", "../.."), ("vae/gone.gguf", "nowhere")]
    {
        install.link(name, to);
    }
    put(&install.path("Lora/ink.safetensors"), Adapter::new(&KLEIN_4B.transformer.bfl(), Kind::Lora, KOHYA).file());
    put(&install.path("Lora/sdxl.safetensors"), stub(&["lora_unet_input_blocks_1.lora_down.weight"]));
    put(&install.path("checkpoints/cut.safetensors"), &fs::read(tiny::path(KLEIN)).unwrap()[..9000]);
    put(&install.path("vae/sdxl_vae.safetensors"), stub(&["post_quant_conv.weight", "decoder.conv_in.weight"]));

    let rows = install.list();
    let files = rows.iter().filter(|row| row["path"].is_string()).map(|row| json!([row["name"], row["role"]]));
    let expected = json!([
        ["whole.safetensors", "transformer"],
        ["my-klein.safetensors", "transformer"],
        ["model-00001-of-00002.safetensors", "text_encoder"],
        ["qwen_3_4b.safetensors", "text_encoder"],
        ["flux2-vae.safetensors", "vae"],
        ["ink.safetensors", "lora"],
    ]);
    assert_eq!(Value::from_iter(files), expected);
    // Only the published tokenizer is left to download.
    let klein = named(&rows, "my-klein.safetensors");
    assert!(klein["kind"] == "klein" && klein["remaining_download_bytes"] == 11_422_654, "{klein}");

    let table = install.under(Run::of(&["list"]));
    let outcome = table.run();
    outcome.succeeded().assert_warns(&["cut.safetensors", "truncated"]);
    outcome.assert_warns(&["gone.gguf"]);
    assert!(outcome.paths().iter().any(|line| line.starts_with("whole.") && line.contains("FLUX.1 dev")), "{outcome}");
    // What is remembered of a header does not outlast its file.
    assert_eq!(tree(&table.home().join(".cache/fluxcore/headers")).len(), 2);
    fs::remove_file(install.path("checkpoints/whole.safetensors")).unwrap();
    install.link("checkpoints/whole.safetensors", tiny::path(KLEIN));
    assert!(table.run().paths().iter().any(|line| line.starts_with("whole.") && line.contains("FLUX.2 Klein")));
}

#[test]
fn a_tag_downloads_only_what_is_not_there_and_rm_leaves_the_rest() {
    let install = Install::new(&FLUX1_PARTS);
    let own = "unet/flux1-dev-Q8_0.gguf";
    put(&install.path(own), fs::read(tiny::path("models/flux-dev-q8/flux1-dev-Q8_0.gguf")).unwrap());
    let (hub, before) = (Hub::new(), tree(&install.path("")));
    install.under(hub.pull("flux-dev:q8")).run().succeeded();
    let asked = hub.front.requests();
    assert!(!asked.is_empty() && asked.iter().all(|request| request.path.contains("tokenizer.json")));
    let rows = install.list();
    assert!(named(&rows, "flux-dev:q8")["downloaded"] == true && named(&rows, "flux-dev:q4")["downloaded"] == false);

    let outcome = install.under(Run::of(&["rm"]).model("flux-dev:q8")).run();
    assert!(outcome.succeeded().paths().iter().any(|line| line.starts_with("kept") && line.contains(own)), "{outcome}");
    install.under(Run::of(&["rm"]).model("flux1-dev-Q8_0.gguf")).assert_refused(&["not a tag"]);
    assert_eq!(tree(&install.path("")), before);

    let install = install.with_comfyuis_tokenizers();
    let picture = install.run("flux-dev:q8").render();
    picture.assert_same_pixels(&Run::quick().tag("flux-dev:q8").render());
    assert_eq!(picture.parameters()["replaced"]["transformer"], "flux1-dev-Q8_0.gguf");
    install.run("flux-dev:q8").set("--t5-variant", "q4").assert_refused(&["Q4_K_M.gguf", "no such file"]);
}

#[test]
fn a_tag_whose_file_has_no_name_of_its_own_takes_the_one_that_is_named_after_its_repository() {
    let install = Install::klein();
    install.link("diffusion_models/flux-2-klein-4b.safetensors", tiny::path(KLEIN));
    install.run_klein("flux2-klein:bf16").render().assert_same_pixels(&Run::quick().render());
    install.run_klein("flux2-klein-base:bf16").assert_refused(&["no such file"]);
}

#[test]
fn a_server_and_a_batch_take_the_names_too() {
    let install = Install::klein();
    install.link("unet/old/my-klein.safetensors", tiny::path("files/transformer-f16-prefixed.safetensors"));
    install.link("checkpoints/whole.safetensors", tiny::path("files/dev1-all-in-one.safetensors"));
    let expected = install.run_klein("flux/my-klein").render();
    let job =
        |model: &str| json!({"model": model, "prompt": "a red fox", "width": 48, "height": 32, "steps": 1, "seed": 7});

    let run = with_tokenizer(install.under(server().unset("--model")));
    let Served { client, .. } = &Served::start(&run);
    let models = client.get("/api/models").json();
    let is_whole = |name| named(models.as_array().unwrap(), name)["downloaded"] == true;
    assert!(
        is_whole("flux/my-klein.safetensors") && is_whole("old/my-klein.safetensors") && !is_whole("whole.safetensors")
    );
    assert!(client.generate(&job("flux/my-klein.safetensors")).image() == expected.bytes);
    client.generate(&job("my-klein")).assert_error(400, "UNKNOWN_MODEL", "unet/old/my-klein.safetensors");
    client.generate(&job("whole")).assert_error(404, "MODEL_NOT_FOUND", "--t5-tokenizer");
    client.generate(&job(tiny::path(KLEIN).to_str().unwrap())).assert_error(400, "UNKNOWN_MODEL", "not one of");
    let remote = with_tokenizer(Run::quick().model("flux/my-klein.safetensors")).set("--host", client.address());
    assert!(remote.render().bytes == expected.bytes);

    // The tokenizer is for the default model, however a job spells it.
    let mut job = job("diffusion_models/flux/my-klein.safetensors");
    job["name"] = "a".into();
    let batch = with_tokenizer(install.under(crate::batch::batch("jobs.jsonl", job.to_string())));
    let batch = batch.set("--model", "flux/my-klein").set("--out-dir", "made");
    batch.run().succeeded();
    Picture::open(&batch.work("made/a.png")).assert_same_pixels(&expected);
}

#[test]
fn an_image_comes_again_from_the_same_folders_here_and_on_a_server() {
    let parts = [("unet/a/dev.safetensors", DEV), ("unet/b/dev.safetensors", DEV)];
    let install = Install::new(&[&parts[..], &FLUX1_PARTS].concat()).with_comfyuis_tokenizers();
    let adapter = Adapter::new(&tiny::flux1::DEV.bfl(), Kind::Lora, KOHYA).file();
    put(&install.path("loras/styles/ink.safetensors"), adapter);
    let run = install.run("a/dev").words(&["a red fox <lora:ink:0.8>"]);
    let first = run.render();
    let again = || from(run.input("first.png", &first.bytes));
    assert!(install.under(again()).render().bytes == first.bytes);
    let retyped = install.under(again()).words(&["a red fox <lora:ink:0.5>"]).render();
    assert_eq!(retyped.parameters()["loras"], json!([{"name": "ink.safetensors", "scale": 0.5}]));

    let serving = install.under(server()).set("--lora-dir", install.path("loras"));
    let served = Served::start(&serving);
    assert!(again().set("--host", served.client.address()).render().bytes == first.bytes);
    assert!(run.unset("--models-dir").set("--host", served.client.address()).render().bytes == first.bytes);
}
