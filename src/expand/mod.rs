//! Prompt expansion: one chat completion that turns a short request into the caption that a model draws best from.
//!
//! A [`Question`] is found offline, when a request is resolved. Its [`Draft`] has the pictures encoded, which takes
//! memory. [`Expander::ask`] only waits. They are apart so that a server can put a limit on each.

mod answer;
mod endpoint;
mod pictures;
mod question;
mod restore;
mod system;

use std::sync::{Mutex, OnceLock};

use ureq::Agent;

use self::endpoint::Endpoint;
pub use self::question::{Draft, Question, hint};
use self::system::SystemPrompts;
use crate::base::lock;
use crate::io::web;
use crate::{ExpandOptions, Options, Result};

/// Checks that there is an endpoint, and that its address and key are well formed. It sends nothing.
pub fn check(options: &ExpandOptions) -> Result<()> {
    Endpoint::new(options).map(drop)
}

/// Checks the settings and the file of an endpoint that later requests may use, if one is named.
pub fn check_if_named(options: &ExpandOptions) -> Result<()> {
    if options.url.is_none() {
        return Ok(());
    }
    check(options).and_then(|()| options.system.iter().try_for_each(|path| SystemPrompts::read(path).map(drop)))
}

/// What an engine keeps from one expansion to the next.
#[derive(Default)]
pub struct Expander {
    agent: OnceLock<Agent>,
    /// The user's system prompts, or else the published ones, once they have been read.
    system: Mutex<Option<SystemPrompts>>,
}

impl Expander {
    /// Returns the caption that replaces the prompt, with the user's boxes in it.
    pub fn ask(&self, options: &Options, draft: &Draft) -> Result<String> {
        let (endpoint, question) = (Endpoint::new(&options.expand)?, &draft.question);
        let chat = draft.chat(&self.system_prompt(options, question)?);
        let reply = endpoint.complete(self.agent.get_or_init(|| web::config().build().new_agent()), chat)?;
        let caption = answer::caption(&reply, question.max_tokens());
        let restored = caption.and_then(|text| restore::with_boxes(text, &question.layout, question.references.len()));
        restored.map_err(|fault| endpoint.failure(fault))
    }

    /// Returns a question's system prompt. It downloads the published ones if they are needed and missing.
    pub fn system_prompt(&self, options: &Options, question: &Question) -> Result<String> {
        if options.expand.system.is_none() && !question.wants_long_caption {
            return Ok(system::own(question));
        }
        // The lock is held through a download, so that there is only one.
        let mut kept = lock(&self.system);
        let prompts = match &*kept {
            Some(prompts) => prompts,
            None => {
                let path = options.expand.system.clone().map_or_else(|| system::published(options), Ok)?;
                kept.insert(SystemPrompts::read(&path)?)
            }
        };
        prompts.entry(question.mode()).map(str::to_owned)
    }
}
