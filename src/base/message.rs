//! Text for people, in which each reader finds settings and files under the names that they know.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The reader of a message.
#[derive(Clone, Copy)]
pub enum Audience {
    /// Someone who gave flags.
    Command,
    /// The author of a job file, who gave fields.
    JobFile,
    /// A client of the server, who gave fields and is not shown the server's folders.
    Client,
    /// Someone who gave flags to `run --host`, and is not shown the server's folders.
    RemoteCommand,
}

/// A sentence, worded once for each audience. Anything that can be displayed converts to one that all read alike.
#[derive(Clone, Debug)]
pub struct Message(Box<[String; 4]>);

/// Builds a [`Message`] as `format!` builds a string. Each `{}` takes something that implements [`Spell`]. What is
/// captured by name, as in `{prompt}`, is left as it is.
macro_rules! message {
    ($text:literal $(, $spelt:expr)* $(,)?) => {
        $crate::base::message::Message::new(|_audience| {
            format!($text $(, $crate::base::message::Spell::spell(&$spelt, _audience))*)
        })
    };
}
pub(crate) use message;

impl Message {
    pub fn new(text: impl Fn(Audience) -> String) -> Self {
        Self(Box::new([Audience::Command, Audience::JobFile, Audience::Client, Audience::RemoteCommand].map(text)))
    }
}

impl<T: Display> From<T> for Message {
    fn from(text: T) -> Self {
        Self::new(|_| text.to_string())
    }
}

/// Something that audiences know by different names.
pub trait Spell {
    fn spell(&self, audience: Audience) -> String;
}

impl<T: Spell + ?Sized> Spell for &T {
    fn spell(&self, audience: Audience) -> String {
        T::spell(self, audience)
    }
}

impl Spell for Message {
    fn spell(&self, audience: Audience) -> String {
        self.0[audience as usize].clone()
    }
}

impl Spell for Path {
    fn spell(&self, audience: Audience) -> String {
        match audience {
            Audience::Client | Audience::RemoteCommand => self.file_name().unwrap_or_default().display().to_string(),
            Audience::Command | Audience::JobFile => self.display().to_string(),
        }
    }
}

impl Spell for PathBuf {
    fn spell(&self, audience: Audience) -> String {
        self.as_path().spell(audience)
    }
}

/// A setting of a request, which is both a flag and a field.
#[derive(Clone, Copy)]
pub struct Setting {
    flag: &'static str,
    field: &'static str,
}

impl Setting {
    pub const BATCH: Self = Self { flag: "--batch", field: "batch_size" };
    pub const BOX: Self = Self { flag: "--box", field: "boxes" };
    pub const CONTROL: Self = Self { flag: "--control", field: "control_image" };
    pub const CONTROL_END: Self = Self { flag: "--control-end", field: "control_end" };
    pub const CONTROL_MODE: Self = Self { flag: "--control-mode", field: "control_mode" };
    pub const CONTROL_MODEL: Self = Self { flag: "--control-model", field: "control_model" };
    pub const CONTROL_PREPROCESS: Self = Self { flag: "--control-preprocess", field: "control_preprocess" };
    pub const CONTROL_SCALE: Self = Self { flag: "--control-scale", field: "control_scale" };
    pub const CONTROL_START: Self = Self { flag: "--control-start", field: "control_start" };
    pub const EXPAND: Self = Self { flag: "--expand", field: "expand" };
    pub const GUIDANCE: Self = Self { flag: "--guidance", field: "guidance" };
    pub const HEIGHT: Self = Self { flag: "--height", field: "height" };
    pub const IMAGE: Self = Self { flag: "--image", field: "source_image" };
    pub const KIND: Self = Self { flag: "--kind", field: "kind" };
    pub const LORA: Self = Self { flag: "--lora", field: "loras" };
    pub const LORA_SCALE: Self = Self { flag: "--lora-scale", field: "a LoRA's scale" };
    pub const MASK: Self = Self { flag: "--mask", field: "mask_image" };
    pub const MASK_MARKS: Self = Self { flag: "--mask-marks", field: "mask_marks" };
    pub const NEGATIVE_PROMPT: Self = Self { flag: "--negative-prompt", field: "negative_prompt" };
    pub const OUTPAINT: Self = Self { flag: "--outpaint", field: "outpaint" };
    pub const PARTIAL_LORA: Self = Self { flag: "--partial-lora", field: "partial_lora" };
    pub const FAST: Self = Self { flag: "--fast", field: "fast" };
    pub const PRECISION: Self = Self { flag: "--precision", field: "precision" };
    pub const REDUX: Self = Self { flag: "--redux", field: "redux_image" };
    pub const REDUX_SCALE: Self = Self { flag: "--redux-scale", field: "redux_scale" };
    pub const REFERENCE: Self = Self { flag: "--reference", field: "edit_images" };
    pub const REFERENCE_SIZE: Self = Self { flag: "--reference-size", field: "reference_size" };
    pub const SHIFT: Self = Self { flag: "--shift", field: "shift" };
    pub const SIGMAS: Self = Self { flag: "--sigmas", field: "sigmas" };
    pub const STEP_CACHE: Self = Self { flag: "--step-cache", field: "step_cache" };
    pub const STEPS: Self = Self { flag: "--steps", field: "steps" };
    pub const STRENGTH: Self = Self { flag: "--strength", field: "strength" };
    pub const WIDTH: Self = Self { flag: "--width", field: "width" };
}

impl Spell for Setting {
    fn spell(&self, audience: Audience) -> String {
        match audience {
            Audience::Command | Audience::RemoteCommand => self.flag.into(),
            Audience::JobFile | Audience::Client => self.field.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_text_stays_as_it_is_though_it_looks_like_a_flag() {
        let (path, prompt) = (Path::new("/srv/cat--mask.png"), "--steps");
        let message = message!("{}: {prompt} needs {}", path, Setting::MASK);
        assert_eq!(message.spell(Audience::Command), "/srv/cat--mask.png: --steps needs --mask");
        assert_eq!(message.spell(Audience::JobFile), "/srv/cat--mask.png: --steps needs mask_image");
        assert_eq!(message.spell(Audience::Client), "cat--mask.png: --steps needs mask_image");
    }
}
