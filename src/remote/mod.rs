//! `run --host`: a whole request goes to `fluxcore serve`, and its progress and its files come back.
//!
//! The route is our own, since mold's leaves settings to the server and passes over those that it does not know. Here the
//! server either draws what a local `run` would, or refuses.

mod client;
mod digests;
mod protocol;
mod submission;

pub use self::client::{Client, DEFAULT_PORT};
pub use self::digests::{digest_of, file_digests, text_digest};
pub use self::protocol::{MAX_BODY_BYTES, ROUTE, RenderedImage, RunEvent, Submission};
pub use self::submission::served_name;
