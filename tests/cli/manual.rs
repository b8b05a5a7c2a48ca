//! Help, completions and man pages.

use crate::support::Run;

fn stdout(run: Run) -> String {
    String::from_utf8(run.run().succeeded().stdout.clone()).unwrap()
}

#[test]
fn completions_know_the_flags_in_each_shell() {
    for shell in ["bash", "zsh", "fish"] {
        let script = stdout(Run::of(&["completions"]).words(&[shell]));
        assert!(script.contains("models-dir") && script.contains("synthetic"), "{shell}");
    }
    Run::of(&["completions", "teletype"]).assert_refused(&["teletype", "bash"]);
}

#[test]
fn there_is_a_man_page_for_each_command_with_its_variables() {
    let run = Run::of(&["man", "."]);
    run.run().succeeded();
    for page in ["fluxcore.1", "fluxcore-run.1", "fluxcore-bench-render.1"] {
        assert!(run.written().iter().any(|name| name == page), "{:?}", run.written());
    }
    assert!(std::fs::read_to_string(run.work("fluxcore-run.1")).unwrap().contains("FLUXCORE_SEED"));
}

#[test]
fn the_first_example_in_the_help_renders_with_no_warning() {
    let help = stdout(Run::of(&["--help"]));
    let prompt = help.split_once("fluxcore run demo \"").unwrap().1.split_once('"').unwrap().0;
    Run::demo(prompt).run().succeeded().assert_no_warning();
}

#[test]
fn the_short_help_of_run_fits_a_screen_and_the_long_one_has_every_flag() {
    let [short, long] = [&["run", "-h"], &["run", "--help"]].map(|words| stdout(Run::of(words)));
    assert!(short.lines().count() <= 45 && short.contains("--reference") && !short.contains("--io-uring"), "{short}");
    assert!(short.contains("--control ") && !short.contains("--control-end"), "{short}");
    assert!(long.contains("--io-uring") && long.contains("FLUXCORE_IO_URING"), "{long}");
}

#[test]
fn the_flag_reference_is_that_of_this_build() {
    let title = "Flags\n\nThis page is generated from the flags' own definitions. Each flag also has a [variable](variables.md).";
    let options = clap_markdown::MarkdownOptions::new().title(title.into()).show_footer(false);
    let page = clap_markdown::help_markdown_command_custom(&fluxcore::cli::command(), &options);
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/flags.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "run `UPDATE_DOCS=1 scripts/test flag_reference`");
}
