//! The tags by which a prompt names its adapters, as in A1111 and Forge: `<lora:NAME:0.8>`.

use std::ops::Range;
use std::path::PathBuf;

use crate::{Error, Lora, Request, Result};

const STARTS: [&str; 2] = ["<lora:", "<lyco:"];

/// Returns where the first tag is.
pub(crate) fn first_tag(text: &str) -> Option<Range<usize>> {
    let opens = |&at: &usize| {
        STARTS.iter().any(|start| text.get(at..at + start.len()).is_some_and(|own| own.eq_ignore_ascii_case(start)))
    };
    let start = text.match_indices('<').map(|(at, _)| at).find(opens)?;
    Some(start..start + text[start..].find('>')? + 1)
}

impl Request {
    /// Takes each tag out of the prompt, and adds the adapter that `find` gives for its name. A tag that has no scale
    /// gets `default_scale`.
    pub(crate) fn apply_lora_tags(
        &mut self,
        default_scale: Option<f32>,
        find: impl Fn(&str) -> Result<PathBuf>,
    ) -> Result<()> {
        let (mut kept, mut rest) = (String::new(), self.prompt.as_str());
        // A prompt past the limit is refused whole.
        if first_tag(rest).is_none() || rest.len() > Self::MAX_PROMPT_BYTES {
            return Ok(());
        }
        while let Some(tag) = first_tag(rest) {
            if self.loras.len() >= Lora::MAX_COUNT {
                let cause = format!("the prompt's tags make more adapters than the limit of {}", Lora::MAX_COUNT);
                return Err(Error::request(cause).and("Take some out"));
            }
            let (name, scale) = parse(&rest[tag.clone()])?;
            self.loras.push(Lora::with_scale_if_given(find(name)?, scale.or(default_scale)));
            kept += &rest[..tag.start];
            rest = &rest[tag.end..];
            // The space that set the tag apart would be a token of its own.
            if kept.ends_with('\n') {
                rest = rest.trim_start_matches(' ');
            } else if rest.starts_with([' ', '\n', ',', '.']) {
                kept.truncate(kept.trim_end_matches(' ').len());
            }
        }
        self.prompt = (kept + rest).trim().into();
        Ok(())
    }
}

/// Returns a tag's name and scale. A1111 takes one scale for the text encoders, and a second for the transformer.
fn parse(tag: &str) -> Result<(&str, Option<f32>)> {
    let mut items = tag[STARTS[0].len()..tag.len() - 1].split(':').map(str::trim);
    let name = items.next().unwrap_or_default();
    let scales = items.map(|item| item.parse().ok().filter(|scale: &f32| scale.is_finite()));
    let cause = match scales.collect::<Option<Vec<_>>>().as_deref() {
        _ if name.is_empty() => "has no name",
        Some([]) => return Ok((name, None)),
        Some(&[scale]) => return Ok((name, Some(scale))),
        Some(&[text, transformer]) if text == transformer => return Ok((name, Some(transformer))),
        Some([_, _]) => "has two scales, and an adapter has one for all its layers",
        _ => "has more after its name than a scale",
    };
    let tag = String::from_iter(tag.chars().take(200));
    Err(Error::request(format_args!("the prompt's tag {tag:?} {cause}")).and("Write it as <lora:NAME:0.8>"))
}
