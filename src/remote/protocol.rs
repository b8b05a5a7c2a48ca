//! What `run --host` and the server send each other. Either refuses a name that it does not know.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Progress;
use crate::api::Preferences;

pub const ROUTE: &str = "/api/run";

/// The largest body of any request. It easily holds four phone photos in base64.
pub const MAX_BODY_BYTES: usize = 64 << 20;

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Submission {
    /// The fields of the request, as the other routes take them.
    pub fields: Map<String, Value>,
    /// Each `--image`, since the fields have a place for only one.
    pub images: Vec<String>,
    pub original_prompt: Option<String>,
    pub preferences: Preferences,
    #[serde(default)]
    pub expected_parts: BTreeMap<String, Option<String>>,
    /// The digest of each file that the request names and the client has, by its flag. The server's must be the same.
    pub files: BTreeMap<String, String>,
    /// The digest of the value of each flag that only the server's operator can set. The server's must be the same.
    pub flags: BTreeMap<String, String>,
}

/// The data of a server-sent event.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunEvent {
    Accepted {
        warnings: Vec<String>,
        expanded_prompt: Option<String>,
    },
    /// The request waits behind this many others.
    Queued(usize),
    Progress(Progress),
    /// A PNG, in base64, of what a step expects the image to be.
    Preview(String),
    Image(RenderedImage),
    Failed {
        error: String,
        code: String,
    },
    Done,
}

#[derive(Serialize, Deserialize)]
pub struct RenderedImage {
    /// The file, in base64.
    pub file: String,
    pub seed: u64,
    /// The model, the size, the seed and the device, in words.
    pub summary: String,
}
