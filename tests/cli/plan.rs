//! `fluxcore plan` for the real models at their real sizes, with no GPU and nothing downloaded.

use serde_json::Value;

use crate::support::Run;

fn request(tag: &str, vram: &str) -> Run {
    Run::of(&["plan"]).without_driver().model(tag).set("--vram", vram).set("--ram", "128GB")
}

fn gb(plan: &Value, field: &str) -> f64 {
    plan[field].as_f64().unwrap_or_else(|| panic!("no {field} in {plan}")) / 1e9
}

#[track_caller]
fn assert_decides(plan: &Value, words: &str) {
    assert!(plan["decisions"].to_string().contains(words), "expected {words:?} in {plan:#}");
}

#[test]
fn dev_q4_and_bf16_flux_1_stream_nothing_on_24_gb() {
    for tag in ["flux2-dev:q4", "flux-dev:bf16"] {
        let plan = request(tag, "24GB").json();
        assert!(plan["fits"] == true && plan["estimated"] == true && plan["streamed_bytes"] == 0, "{plan:#}");
        assert!((17.0..23.5).contains(&gb(&plan, "resident_bytes")) && gb(&plan, "peak_bytes") < 23.5, "{plan:#}");
    }
}

#[test]
fn more_than_the_usual_steps_take_no_more_memory() {
    for (tag, usual, more) in
        [("flux-schnell:q8", "4", "40"), ("flux-dev:q8", "25", "100"), ("flux2-dev:q4", "50", "100")]
    {
        let peak = |steps| gb(&request(tag, "24GB").set("--steps", steps).json(), "peak_bytes");
        assert_eq!(peak(more), peak(usual), "{tag}");
    }
}

#[test]
fn modulation_that_streams_is_computed_for_more_steps_at_a_time() {
    for (steps, words) in [("28", "of modulation once"), ("100", "of modulation every 32 steps")] {
        assert_decides(&request("flux-dev:bf16", "24GB").set("--steps", steps).json(), words);
    }
}

#[test]
fn devs_workspaces_and_its_encoder_are_within_their_targets() {
    let plan = request("flux2-dev:q8", "24GB").json();
    for (field, most) in [("denoise_workspace_bytes", 1.0), ("decode_workspace_bytes", 1.4), ("encode_peak_bytes", 2.6)]
    {
        assert!((0.4..=most).contains(&gb(&plan, field)), "{field}: {plan:#}");
    }
    // Its blocks are 33.4 GB in Q8_0, and all but a slot or two of the card is used before any streams.
    let unused = gb(&plan, "budget_bytes") - gb(&plan, "peak_bytes");
    assert!((11.0..13.0).contains(&gb(&plan, "streamed_bytes")) && unused < gb(&plan, "slot_bytes"), "{plan:#}");
}

#[test]
fn every_tag_fits_8_gb_at_1328x1328_without_tiles() {
    let tags = Run::of(&["list"]).json();
    for tag in tags.as_array().unwrap().iter().map(|entry| entry["name"].as_str().unwrap()) {
        let plan = request(tag, "8GB").set("--width", "1328").set("--height", "1328").json();
        assert!(plan["fits"] == true && plan["vae_tile"].is_null() && gb(&plan, "peak_bytes") < 7.5, "{plan:#}");
    }
}

#[test]
fn what_does_not_fit_the_hosts_ram_streams_from_disk() {
    let plan = |ram| request("flux2-dev:bf16", "24GB").set("--ram", ram).json();
    let (large, small) = (plan("128GB"), plan("32GB"));
    assert_eq!(large["streamed_bytes"], small["streamed_bytes"]);
    assert!(large["streamed_from_disk_bytes"] == 0 && gb(&large, "host_bytes") > gb(&large, "streamed_bytes"));
    // 8 GiB stays free, and the staging is 0.27 GB.
    assert!((22.0..32.0 - 8.589 + 0.27).contains(&gb(&small, "host_bytes")), "{small:#}");
    assert!(gb(&small, "streamed_from_disk_bytes") > 18.0, "{small:#}");
    assert_decides(&small, "past the page cache");
}

#[test]
fn fp8_is_upcast_as_far_as_it_fits_unless_the_variable_says_otherwise() {
    // Klein 9B's blocks have 8.7 billion weights.
    let resident = |run: Run| gb(&run.json(), "resident_bytes");
    let fp8 = |vram| request("flux2-klein-9b:fp8", vram);
    assert!(resident(fp8("24GB")) > 17.4);
    let partly = fp8("16GB").json();
    assert!((12.0..14.0).contains(&gb(&partly, "resident_bytes")) && partly["streamed_bytes"] == 0, "{partly:#}");
    assert!(resident(fp8("24GB").env("MOLD_FLUX2_FP8_CACHE", "0")) < 10.0);
    let forced = fp8("16GB").env("MOLD_FLUX2_FP8_CACHE", "1").json();
    assert!(forced["fits"] == false && forced["problem"].to_string().contains("--flux2-fp8-cache"), "{forced:#}");
}

#[test]
fn offload_streams_everything_and_no_offload_nothing() {
    let klein = |vram| request("flux2-klein:bf16", vram);
    let offloaded = klein("24GB").env("MOLD_OFFLOAD", "1").json();
    assert!(gb(&offloaded, "streamed_bytes") > 7.3 && gb(&offloaded, "resident_bytes") < 0.2, "{offloaded:#}");
    assert_eq!(klein("24GB").env("MOLD_OFFLOAD", "1").switch("--no-offload").json()["streamed_bytes"], 0);
    assert!(gb(&klein("24GB").env("FLUXCORE_NO_OFFLOAD", "1").switch("--offload").json(), "streamed_bytes") > 7.3);
    let refused = klein("6GB").switch("--no-offload").json();
    assert!(refused["fits"] == false && refused["problem"].to_string().contains("--no-offload"), "{refused:#}");
}

#[test]
fn max_vram_bounds_the_peak() {
    let plan = request("flux-dev:q8", "80GB").set("--max-vram", "6GiB").json();
    assert!(plan["budget_bytes"] == 6u64 << 30 && (6.2..=6.4425).contains(&gb(&plan, "peak_bytes")), "{plan:#}");
}

#[test]
fn the_encoder_stays_resident_only_if_asked_and_if_the_transformer_loses_nothing() {
    // 27 layers of Qwen3-4B are 5.45 GB.
    let eager = |vram| request("flux2-klein:q8", vram).env("MOLD_EAGER", "1").json();
    let growth = gb(&eager("24GB"), "peak_bytes") - gb(&request("flux2-klein:q8", "24GB").json(), "peak_bytes");
    assert!((5.45..5.6).contains(&growth), "{growth}");
    assert_eq!(eager("8GB")["streamed_bytes"], 0);
    assert_decides(&eager("8GB"), "--eager does not fit");
    let on_cpu = request("flux2-klein:q8", "8GB").set("--device-text-encoders", "cpu").json();
    assert_eq!(on_cpu["encode_peak_bytes"], 0);
}

#[test]
fn keep_te_ram_pins_the_encoder_at_once_where_the_floor_stays_free() {
    let host =
        |ram| gb(&request("flux2-dev:q4", "24GB").set("--ram", ram).env("MOLD_KEEP_TE_RAM", "1").json(), "host_bytes");
    // The 30 layers are 33.3 GB.
    assert!(host("64GB") > 33.3 && host("40GB") < 0.3);
    assert!(gb(&request("flux2-dev:q4", "24GB").json(), "host_bytes") < 0.3);
}

#[test]
fn tiles_are_the_last_resort_and_a_refusal_names_a_size_that_fits() {
    let tiled = request("flux2-klein:q8", "1.5GB").json();
    assert!(tiled["fits"] == true && tiled["vae_tile"].is_array(), "{tiled:#}");

    let refused = request("flux2-dev:bf16", "3GB").json();
    let problem = refused["problem"].as_str().unwrap();
    assert!(
        refused["fits"] == false && problem.contains("needs 2.") && problem.contains("card of 3.00 GB"),
        "{problem}"
    );
    let side = problem.split_once(" would fit").unwrap().0.rsplit('x').next().unwrap();
    assert_eq!(request("flux2-dev:bf16", "3GB").set("--width", side).set("--height", side).json()["fits"], true);
}

#[test]
fn the_table_gives_each_phase_and_bad_settings_are_refused() {
    let table = request("flux2-klein", "12GiB").run().succeeded().paths().join("\n");
    for words in ["flux2-klein:q8, 1024x1024, 4 steps: fits", "estimated", "denoising", "decoding", "page-locked RAM"] {
        assert!(table.contains(words), "{table}");
    }
    request("flux2-klein", "24").assert_refused(&["--vram", "24GB"]);
    request("flux2-klein", "24GB").unset("--vram").assert_refused(&["--vram"]);
    request("flux2-klein", "24GB").env("MOLD_KEEP_TE_RAM", "maybe").assert_refused(&["MOLD_KEEP_TE_RAM", "auto"]);
    request("flux2-klein", "24GB").set("--width", "0").assert_refused(&["--width"]);
}

/// The launches in a step of the kernels whose names start so.
fn launches(plan: &Value, start: &str) -> u64 {
    let kinds = plan["launches"].as_array().unwrap().iter();
    let named = kinds.filter(|kind| kind["kernel"].as_str().unwrap().starts_with(start));
    named.map(|kind| kind["count"].as_u64().unwrap()).sum()
}

#[test]
fn fast_runs_nvfp4_on_a_5090s_4_bit_tensor_cores_and_streams_nothing_on_12_gb() {
    let plan = request("flux-dev:nvfp4", "12GB").set("--card", "rtx5090").switch("--fast").switch("--launches").json();
    assert!(plan["precision"] == "fp4" && plan["attention"] == "int8", "{plan:#}");
    assert!(plan["fits"] == true && plan["streamed_bytes"] == 0 && plan["vae_tile"].is_null(), "{plan:#}");
    let (double, single) = (19, 38);
    for (start, count) in [
        // A double block's MLP has two 4-bit layers, and a single block's `linear1` is two launches.
        ("linear_fp4_", 2 * double + 3 * single),
        ("linear_fp8_", double),
        ("attention_", double + single),
        ("attention_int8", double + single),
        ("layer_norm_fp4", double + single),
        ("layer_norm_fp8", double),
        // Only attention's output is quantised by a launch of its own. An MLP's is quantised in its epilogue.
        ("quantise_fp", single),
        ("expand_", 0),
    ] {
        assert_eq!(launches(&plan, start), count, "{start}: {plan:#}");
    }
}

#[test]
fn nvfp4_stays_packed_on_any_card_and_the_plan_names_the_faster_flag() {
    // The files are 2.46 GB, and 9.19 GB of which 1.08 GB is QKV in FP8. In BF16 they would be 7.75 GB and 23.8 GB.
    for (tag, resident) in [("flux2-klein:nvfp4", 2.46..2.7), ("flux-dev:nvfp4", 9.19..10.5)] {
        for (card, flag) in [("rtx5090", "--precision fp4 or --fast"), ("h100", "--precision fp8 or --fast")] {
            let plan = request(tag, "80GB").set("--card", card).json();
            assert!(plan["precision"] == "exact" && resident.contains(&gb(&plan, "resident_bytes")), "{plan:#}");
            assert_decides(&plan, flag);
        }
    }
}

#[test]
fn fp4_needs_an_nvfp4_tag_and_a_card_that_multiplies_it() {
    let fp4 = |tag, card| request(tag, "24GB").set("--card", card).set("--precision", "fp4");
    fp4("flux-dev:q4", "rtx5090").assert_refused(&["--precision fp4", "flux-dev:q4", "flux-dev:nvfp4"]);
    fp4("flux-dev:nvfp4", "rtx4090").assert_refused(&["--precision fp4"]);
    assert_eq!(fp4("flux2-dev:nvfp4", "rtx5090").json()["streamed_bytes"], 0);
}
