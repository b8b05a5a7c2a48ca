//! The caption in a chat completion.

use serde_json::Value;

use crate::Request;

const OTHER_MODEL: &str = "Try another model with --expand-model";

/// What an endpoint did wrong.
#[derive(Debug)]
pub struct Fault {
    /// The rest of a sentence about the endpoint.
    pub cause: String,
    /// What it or the network said, which only the one who named it may see.
    pub detail: Option<String>,
    pub fix: &'static str,
}

impl Fault {
    pub fn new(cause: impl Into<String>, fix: &'static str) -> Self {
        Self { cause: cause.into(), detail: None, fix }
    }

    pub fn empty() -> Self {
        Self::new("gave an empty answer", OTHER_MODEL)
    }

    pub fn oversized() -> Self {
        let limit = Request::MAX_PROMPT_BYTES;
        Self::new(format!("gave an answer that is longer than a prompt's limit of {limit} bytes"), OTHER_MODEL)
    }
}

/// Returns the explanation in the body of an error, in OpenAI's shape or another common one.
pub fn explanation(body: &[u8]) -> Option<String> {
    let Ok(json) = serde_json::from_slice::<Value>(body) else {
        let text = String::from_utf8_lossy(body).trim().to_owned();
        return (!text.is_empty() && !text.starts_with('<')).then_some(text);
    };
    let places = [&json["error"]["message"], &json["error"], &json["message"], &json["detail"], &json[0]["error"]];
    let found = places.into_iter().find(|value| !value.is_null())?;
    Some(found.as_str().map_or_else(|| found.to_string(), str::to_owned))
}

pub fn caption(body: &[u8], max_tokens: u32) -> Result<String, Fault> {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let (message, finish) = (&json["choices"][0]["message"], json["choices"][0]["finish_reason"].as_str());
    if !message.is_object() {
        let fix = "Check that --expand-url is an OpenAI-compatible API, such as http://localhost:8080/v1";
        return Err(Fault { detail: explanation(body), ..Fault::new("answered, but not with a chat completion", fix) });
    }
    if finish == Some("length") {
        let cause = format!("cut its answer short, at {max_tokens} tokens or at the end of its context");
        return Err(Fault::new(cause, "Give it a longer context, turn its thinking off, or change --expand-model"));
    }
    let refusal = message["refusal"].as_str().filter(|text| !text.is_empty());
    if finish == Some("content_filter") || refusal.is_some() {
        let fault = Fault::new("declined the prompt", "Reword it, or try another model with --expand-model");
        return Err(Fault { detail: refusal.map(str::to_owned), ..fault });
    }
    let text = match &message["content"] {
        Value::Array(parts) => parts.iter().filter_map(|part| part["text"].as_str()).collect(),
        content => content.as_str().unwrap_or_default().to_owned(),
    };
    match unwrapped(without_thinking(&text)) {
        "" => Err(Fault::empty()),
        caption if caption.len() > Request::MAX_PROMPT_BYTES => Err(Fault::oversized()),
        caption => Ok(caption.into()),
    }
}

/// Some chat templates open the block themselves, so only its end is in the answer. One that never ends leaves nothing.
fn without_thinking(text: &str) -> &str {
    let after = text.rsplit("</think>").next().unwrap_or_default();
    after.split("<think>").next().unwrap_or_default().trim()
}

/// Removes a code fence or quotes that stand around the whole answer.
fn unwrapped(text: &str) -> &str {
    let fenced = text.strip_prefix("```").and_then(|rest| Some(rest.strip_suffix("```")?.split_once('\n')?.1));
    let quoted = || text.strip_prefix('"')?.strip_suffix('"').filter(|inner| !inner.contains('"'));
    fenced.or_else(quoted).unwrap_or(text).trim()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn thinking_and_wrapping_are_no_part_of_a_caption() {
        for (content, expected) in [
            (json!("<think>A fox?</think>\n\nA fox."), Some("A fox.")),
            (json!("Perhaps a fox.</think>A fox."), Some("A fox.")),
            (json!("<think>A fox, or"), None),
            (json!("```text\nA fox.\n```"), Some("A fox.")),
            (json!("\"A fox.\""), Some("A fox.")),
            (json!("\"OPEN\" above \"SHUT\""), Some("\"OPEN\" above \"SHUT\"")),
            (json!([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "A fox."}]), Some("A fox.")),
            (Value::Null, None),
        ] {
            let body = json!({"choices": [{"message": {"content": content}}]}).to_string();
            assert_eq!(caption(body.as_bytes(), 1).ok().as_deref(), expected, "{content}");
        }
    }
}
