//! The flags that add to a prompt, or have it rewritten.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::{mold, variables};
use crate::boxes::unescaped;
use crate::{BoundingBox, ExpandOptions, Options, Request};

#[derive(Args)]
#[command(next_help_heading = "Prompt")]
pub struct PromptArgs {
    /// Have the language model at --expand-url write a long prompt from yours
    ///
    /// The prompt and any references are sent to it. The image records both prompts.
    #[arg(long)]
    expand: bool,

    /// Turn --expand off, such as one from a variable
    #[arg(long)]
    no_expand: bool,

    /// An OpenAI-compatible chat endpoint, as in http://localhost:8080/v1
    #[arg(long, value_name = "URL", alias = "expand-backend")]
    expand_url: Option<String>,

    /// The language model to ask for [default: the endpoint's own]
    #[arg(long, value_name = "NAME")]
    expand_model: Option<String>,

    /// The endpoint's API key; its variable keeps it out of the list of processes
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    expand_key: Option<String>,

    /// Replace the system prompt with this text, or with JSON that has t2i, i2i, t2i_bbox and i2i_bbox
    #[arg(long, value_name = "FILE")]
    expand_system: Option<PathBuf>,

    /// Seconds that the endpoint may take over an answer
    #[arg(long, value_name = "SECONDS", default_value_t = ExpandOptions::default().timeout.as_secs(), value_parser = clap::value_parser!(u64).range(1..=3600))]
    expand_timeout: u64,

    /// Place something, on FLUX 3; edges are 0 to 1000 at any size; may be repeated
    #[arg(long = "box", value_name = "TOP,LEFT,BOTTOM,RIGHT:TEXT", allow_hyphen_values = true)]
    boxes: Vec<BoundingBox>,
}

impl PromptArgs {
    /// Turns `--expand` on if mold's config does, and its variable does not say otherwise.
    pub fn or_expanding(self, is_configured: bool) -> Self {
        let is_by_config = is_configured && !self.expand && !self.no_expand && !variables::is_set("expand");
        if is_by_config {
            log::info!("mold's config turns --expand on");
        }
        Self { expand: self.expand || is_by_config, ..self }
    }

    pub fn add_to(self, request: &mut Request, options: &mut Options) {
        request.expand = self.expand && !self.no_expand;
        request.boxes = self.boxes.into_iter().map(|one| BoundingBox::new(one.edges, unescaped(&one.text))).collect();
        options.expand = ExpandOptions {
            // To mold, `local` is a language model of its own. We have none, so it names no endpoint.
            url: self.expand_url.filter(|url| !["", "local"].contains(&url.trim())),
            model: self.expand_model,
            key: self.expand_key,
            system: self.expand_system,
            timeout: Duration::from_secs(self.expand_timeout),
        };
        if request.expand {
            mold::warn_of_expansion_settings();
        }
    }
}
