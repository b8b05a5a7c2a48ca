//! What is asked for one request, and the chat that asks it.

use serde_json::{Value, json};

use super::pictures;
use crate::base::message::{Setting, message};
use crate::boxes::{Layout, holds_boxes};
use crate::flux::models::Profile;
use crate::{Error, Picture, Request, Result};

/// Black Forest Labs' limit for its upsampler.
const LONG_ANSWER_TOKENS: u32 = 3584;
/// This is twice what the other models read, so that a wordy answer is cut with a warning and does not fail.
const SHORT_ANSWER_TOKENS: u32 = 1024;
/// It keeps greedy decoding out of loops. An edit has none, since it must repeat what its pictures hold.
const PRESENCE_PENALTY: f64 = 1.5;
/// About 35 words. The captions that FLUX 3 was trained on have 50 to 350.
const SHORT_PROMPT_BYTES: usize = 200;

/// Returns advice for a prompt that is far shorter than those which the model was trained on.
pub fn hint(request: &Request, profile: &Profile) -> Option<&'static str> {
    let is_short = request.prompt.len() < SHORT_PROMPT_BYTES && !holds_boxes(&request.prompt);
    (profile.long_captions && is_short && !request.expand && request.original_prompt.is_none())
        .then_some("this model draws better from a long, detailed prompt. Write one, or have --expand write it")
}

/// A prompt that is still to be expanded.
#[derive(Clone)]
pub struct Question {
    /// The user's words, and the boxes that the answer must keep. There may be none.
    pub(super) layout: Layout,
    pub(super) references: Vec<Picture>,
    pub(super) wants_long_caption: bool,
    /// The tokens that the image model reads.
    pub(super) text_tokens: usize,
}

impl Question {
    /// Returns `None` unless the request wants expansion and has a prompt that needs it.
    pub fn new(request: &Request, profile: &Profile, references: &[Picture]) -> Result<Option<Self>> {
        // Redux and Fill need no prompt.
        if !request.expand || request.prompt.trim().is_empty() {
            return Ok(None);
        }
        let layout = match Layout::parse(&request.prompt) {
            // A prompt that cites all its own boxes is what an expansion would have written.
            Some(layout) if layout.rows.iter().all(|row| layout.cites(row)) => return Ok(None),
            Some(layout) => layout,
            None if holds_boxes(&request.prompt) => {
                let cause = "the prompt's boxes are not one valid JSON list at its end";
                return Err(Error::request(message!("{cause}, so {} would lose them. Correct it", Setting::EXPAND)));
            }
            None => Layout::new(&request.prompt, &request.boxes, !references.is_empty()),
        };
        let (wants_long_caption, text_tokens) = (profile.long_captions, profile.text_tokens);
        Ok(Some(Self { layout, references: references.into(), wants_long_caption, text_tokens }))
    }

    /// Decodes the references, and encodes them as the language model is to see them.
    pub fn draft(self) -> Result<Draft> {
        let encoded = self.references.iter().map(|picture| pictures::data_url(picture, self.references.len()));
        Ok(Draft { pictures: encoded.collect::<Result<_>>()?, question: self })
    }

    /// Returns the name of its entry in a file of system prompts.
    pub(super) fn mode(&self) -> &'static str {
        match (self.references.is_empty(), self.layout.rows.is_empty()) {
            (true, true) => "t2i",
            (true, false) => "t2i_bbox",
            (false, true) => "i2i",
            (false, false) => "i2i_bbox",
        }
    }

    pub(super) fn max_tokens(&self) -> u32 {
        if self.wants_long_caption { LONG_ANSWER_TOKENS } else { SHORT_ANSWER_TOKENS }
    }

    /// Returns the text of the user's turn.
    fn text(&self) -> String {
        let (count, has_boxes) = (self.references.len(), !self.layout.rows.is_empty());
        let mut text = self.layout.caption.clone();
        if count > 0 {
            let names = Vec::from_iter((0..count).map(|index| format!("ref_image_{index}"))).join(", ");
            let named = if has_boxes { format!(" They are called {names}.") } else { String::new() };
            text = format!("The attached pictures are the references, in order.{named}\nThe edit to make: {text}");
        }
        if has_boxes {
            text += "\n\nThe user has fixed these boxes. Each is [top, left, bottom, right], from 0 to 1000. Cite each \
                     by its id, and change nothing in the list but the descriptions:\n";
            text += &self.layout.list();
        }
        text
    }
}

/// A question that is ready to send.
pub struct Draft {
    pub(super) question: Question,
    pictures: Vec<String>,
}

impl Draft {
    /// Returns the body of the chat completion, without the language model's name.
    pub(super) fn chat(&self, system: &str) -> Value {
        let mut chat = json!({
            "temperature": 0,
            "max_tokens": self.question.max_tokens(),
            // llama.cpp, vLLM and SGLang hand this to the model's chat template.
            "chat_template_kwargs": {"enable_thinking": false},
        });
        let text = self.question.text();
        // Some endpoints that have no vision take only a string.
        let content = if self.pictures.is_empty() {
            chat["presence_penalty"] = PRESENCE_PENALTY.into();
            json!(text)
        } else {
            let pictures = self.pictures.iter().map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
            pictures.chain([json!({"type": "text", "text": text})]).collect()
        };
        chat["messages"] = json!([{"role": "system", "content": system}, {"role": "user", "content": content}]);
        chat
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Kind;

    fn long() -> Profile {
        Profile { long_captions: true, ..*Kind::Dev1.profile() }
    }

    #[test]
    fn references_and_boxes_choose_the_system_prompt_and_the_decoding() {
        let png = crate::io::image::png(64, 64, &[0; 64 * 64 * 3], &[]).unwrap();
        let picture = [Picture::read("a.png", &png[..]).unwrap()];
        for (references, boxes, mode) in [(0, 0, "t2i"), (0, 1, "t2i_bbox"), (1, 0, "i2i"), (1, 1, "i2i_bbox")] {
            let boxes = vec!["1,2,30,40:a kite".parse().unwrap(); boxes];
            let request = Request { expand: true, boxes, ..Request::new("", "a beach") };
            let question = Question::new(&request, &long(), &picture[..references]).unwrap().unwrap();
            assert_eq!(question.mode(), mode);
            let text = question.text();
            assert_eq!(text.contains(r#"bbox": [1, 2, 30, 40], "desc": "a kite"}]"#), mode.ends_with("bbox"));
            assert_eq!(text.contains("ref_image_0") && text.contains("tgt_bbox"), mode == "i2i_bbox");
            let chat = question.draft().unwrap().chat("");
            assert_eq!((&chat["max_tokens"], &chat["temperature"]), (&json!(3584), &json!(0)));
            assert_eq!(chat["presence_penalty"].as_f64(), (references == 0).then_some(1.5));
        }
    }

    #[test]
    fn only_a_short_prompt_that_nothing_expands_gets_the_hint() {
        let short = || Request::new("", "a red fox");
        assert!(hint(&short(), &long()).is_some_and(|hint| hint.contains("--expand") && !hint.contains('\n')));
        assert!(hint(&short(), Kind::Dev1.profile()).is_none());
        for request in [
            Request { expand: true, ..short() },
            Request { original_prompt: Some("a fox".into()), ..short() },
            Request::new("", "a red fox ".repeat(30)),
        ] {
            assert!(hint(&request, &long()).is_none());
        }
    }
}
