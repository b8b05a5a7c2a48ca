//! Where pictures go, in which format, and what is recorded in them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::{Picture, Run};

#[test]
fn the_path_goes_to_stdout_and_progress_to_stderr() {
    let run = Run::quick().unset("--output").set("-o", "my fox.png");
    let outcome = run.run();
    assert_eq!(outcome.succeeded().stdout, b"my fox.png\n");
    assert_eq!(run.written(), ["my fox.png"]);
    assert!(!outcome.stderr.is_empty());
    outcome.assert_warns_only_of_the_size();
}

#[test]
fn quiet_keeps_the_warnings() {
    let outcome = Run::quick().switch("--quiet").run();
    outcome.succeeded().assert_warns_only_of_the_size();
    assert_eq!(outcome.stderr.lines().count(), 1, "{outcome}");
}

#[test]
fn quiet_prints_only_the_path() {
    for flag in ["-q", "--quiet"] {
        let outcome = Run::demo("a red circle").set("--steps", "1").switch(flag).run();
        assert_eq!((outcome.succeeded().paths(), &*outcome.stderr), (vec!["out.png"], ""));
    }
}

#[test]
fn quiet_still_prints_errors() {
    Run::long().switch("--quiet").set("--vae", "absent.safetensors").assert_refused(&["absent.safetensors"]);
}

#[test]
fn default_names_have_the_model_and_a_timestamp_and_never_collide() {
    let run = Run::quick().tag("flux2-klein:q8").unset("--output").set("--batch", "2");
    // Started together, the two almost always share their second.
    let outcomes = [run.start(), run.start()].map(|running| running.finish());
    for outcome in &outcomes {
        outcome.succeeded();
    }
    let names = run.written();
    assert_eq!(names.len(), 4, "{names:?}");
    for name in names {
        let stamp = name.strip_prefix("fluxcore-flux2-klein-q8-").and_then(|rest| rest.strip_suffix(".png"));
        assert!(stamp.is_some_and(|stamp| stamp.starts_with(|c: char| c.is_ascii_digit())), "{name}");
        assert_eq!(Picture::open(&run.work(&name)).size, (48, 32));
    }
}

#[test]
fn the_default_name_for_a_folder_is_in_the_working_directory_and_ends_as_the_format_does() {
    let run = Run::quick().unset("--output").set("--format", "jpeg");
    run.run().succeeded();
    let [name] = &run.written()[..] else { panic!("{:?}", run.written()) };
    assert!(name.starts_with("fluxcore-klein-4b-") && (name.ends_with(".jpg") || name.ends_with(".jpeg")), "{name}");
    assert!(Picture::open(&run.work(name)).is_jpeg);
}

#[test]
fn an_existing_file_is_kept_unless_overwrite_is_given() {
    let (refused, allowed) = (Run::long(), Run::quick().switch("--overwrite"));
    for run in [&refused, &allowed] {
        fs::write(run.work("out.png"), "precious").unwrap();
    }
    refused.assert_refused(&["out.png", "exists", "--overwrite"]);
    assert_eq!(fs::read(refused.work("out.png")).unwrap(), b"precious");
    assert_eq!(allowed.render().size, (48, 32));
}

#[test]
fn an_empty_file_such_as_mktemp_makes_is_replaced() {
    let run = Run::quick();
    fs::write(run.work("out.png"), "").unwrap();
    assert_eq!(run.render().size, (48, 32));
}

#[test]
fn a_batch_is_refused_at_once_if_any_of_its_names_is_taken() {
    let run = Run::long().set("--batch", "3");
    fs::write(run.work("out-2.png"), "precious").unwrap();
    run.assert_refused(&["out-2.png", "--overwrite"]);
}

#[test]
fn a_refused_request_does_not_touch_the_file_that_it_would_overwrite() {
    let run = Run::long().switch("--overwrite").set("--vae", "absent.safetensors");
    fs::write(run.work("out.png"), "precious").unwrap();
    run.assert_refused(&["absent.safetensors"]);
    assert_eq!(fs::read(run.work("out.png")).unwrap(), b"precious");
}

#[test]
fn a_picture_has_the_permissions_of_any_new_file() {
    let run = Run::quick();
    run.run().succeeded();
    let permissions = |path| fs::metadata(path).unwrap().permissions();
    assert_eq!(permissions(run.work("out.png")), permissions(run.input("ordinary", "")));
}

#[test]
fn an_unwritable_output_is_refused_before_the_work() {
    // Permissions would not stop root, so these are places where nobody can write.
    for (path, cause) in [("absent/out.png", "not exist"), ("file/out.png", "not a directory")] {
        let run = Run::long().set("--output", path);
        fs::write(run.work("file"), "text").unwrap();
        run.assert_refused(&[path, cause]);
    }
}

#[test]
fn a_folder_as_the_output_takes_a_default_name() {
    let run = Run::quick().set("--output", "pictures");
    fs::create_dir(run.work("pictures")).unwrap();
    let outcome = run.run();
    assert_eq!(run.take_picture(&outcome).size, (48, 32));
    assert!(outcome.paths()[0].starts_with("pictures/fluxcore-klein-4b-"), "{outcome}");
}

#[test]
fn a_name_too_long_for_the_file_system_is_refused_before_the_work() {
    let name = "x".repeat(300) + ".png";
    Run::long().set("--output", &name).assert_refused(&[&name, "too long|invalid filename"]);
}

#[test]
fn a_dash_sends_the_picture_and_nothing_else_to_stdout() {
    let run = Run::quick().set("--output", "-");
    assert!(run.run().succeeded().stdout == Run::quick().render().bytes);
    assert!(run.written().is_empty());
    assert!(Picture::decode(run.set("--format", "jpeg").run().stdout).is_jpeg);
}

#[test]
fn a_batch_cannot_go_to_stdout() {
    Run::long().set("--output", "-").set("--batch", "2").assert_refused(&["--batch", "stdout"]);
}

#[test]
fn the_extension_picks_the_format() {
    let png = Run::quick().render();
    assert!(!png.is_jpeg);
    for name in ["out.jpg", "out.JPEG"] {
        let jpeg = Run::quick().set("--output", name).render();
        assert!(jpeg.is_jpeg, "{name}");
        // Coloured noise is JPEG's worst case, but swapped channels or a wrong stride score under 17 dB.
        assert!(jpeg.psnr(&png) > 22.0, "{name}: {} dB", jpeg.psnr(&png));
    }
}

#[test]
fn an_extension_of_another_format_is_refused() {
    Run::long().set("--output", "out.gif").assert_refused(&["gif", "png"]);
    Run::long().set("--output", "out.png").set("--format", "jpeg").assert_refused(&["out.png", "--format"]);
}

#[test]
fn a_png_records_the_request_as_mold_does() {
    let picture = Run::quick().tag("flux2-klein:bf16").set("--steps", "2").render();
    let expected = [
        ("mold:prompt", "a red fox"),
        ("mold:model", "flux2-klein:bf16"),
        ("mold:seed", "7"),
        ("mold:steps", "2"),
        ("mold:width", "48"),
        ("mold:height", "32"),
    ];
    for (keyword, text) in expected {
        assert_eq!(picture.latin1_text[keyword], text);
    }
    assert_eq!(picture.latin1_text["mold:guidance"].parse(), Ok(1.0));
}

#[test]
fn a_prompt_beyond_ascii_is_recorded_as_utf8_and_survives_in_the_parameters() {
    let prompt = "un \"café\"\nà 東京";
    let picture = Run::quick().words(&[prompt]).set("--seed", u64::MAX.to_string()).render();
    assert_eq!(picture.utf8_text["mold:prompt"], prompt);

    let parameters = picture.parameters();
    assert_eq!(parameters["prompt"], prompt);
    for (key, value) in [("seed", u64::MAX), ("steps", 1), ("width", 48), ("height", 32)] {
        assert_eq!(parameters[key], value, "{key}");
    }
}

#[test]
fn no_metadata_keeps_the_prompt_out_of_the_file() {
    let bare = Run::quick().switch("--no-metadata").render();
    assert!(bare.latin1_text.is_empty() && bare.utf8_text.is_empty());
    bare.assert_same_pixels(&Run::quick().render());

    let tells =
        |run: Run| String::from_utf8_lossy(&run.set("--output", "out.jpg").render().bytes).contains("a red fox");
    assert!(tells(Run::quick()) && !tells(Run::quick().switch("--no-metadata")));
}

#[test]
fn a_replaced_file_keeps_its_permissions() {
    let run = Run::quick().switch("--overwrite");
    fs::write(run.work("out.png"), "private").unwrap();
    fs::set_permissions(run.work("out.png"), fs::Permissions::from_mode(0o600)).unwrap();
    run.run().succeeded();
    assert_eq!(run.work("out.png").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn dev_stdout_gets_the_image_and_nothing_else() {
    let [dash, device] = ["-", "/dev/stdout"].map(|name| Run::quick().set("--output", name).run());
    assert!(dash.succeeded().stdout == device.succeeded().stdout);
}
