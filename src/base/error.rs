//! The one error type. Its message names the file or flag, the cause and the fix; its kind says whose fault it is.

use std::path::Path;

use super::message::{Audience, Message, Spell, message};

/// The result of anything that can fail in fluxcore.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in the terms that a caller can act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting is out of range, or contradicts another.
    InvalidRequest,
    /// A file that the request names is missing, damaged or not what it should be.
    InvalidFile,
    /// The device has too little memory for the request.
    OutOfMemory,
    /// The driver, the card or the kernel compiler is missing or has failed.
    Device,
    /// The model produced an infinity or a NaN.
    NonFinite,
    /// Writing a result failed.
    Io,
    /// The hub cannot be reached, refuses a file, or sends one that is corrupt.
    Download,
    /// The endpoint that expands prompts cannot be reached, refuses, or gives an answer that is of no use.
    Expansion,
    /// That endpoint has not answered in time.
    ExpansionTimeout,
    /// The progress callback asked to stop.
    Cancelled,
}

/// An error with a message that is ready to show to a user.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .message.spell(Audience::Command))]
pub struct Error {
    kind: ErrorKind,
    message: Message,
    /// Whether the request is at fault, and not the host or the files that are installed on it.
    pub(crate) is_callers_fault: bool,
}

impl Error {
    /// Returns the class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<Message>) -> Self {
        Self { kind, message: message.into(), is_callers_fault: kind == ErrorKind::InvalidRequest }
    }

    /// Appends a sentence to the message.
    pub(crate) fn and(self, sentence: impl Into<Message>) -> Self {
        let sentence = sentence.into();
        Self { message: message!("{}. {}", self.message, sentence), ..self }
    }

    /// Marks an error about a file as the caller's fault: the request should not have brought or named that file.
    pub(crate) fn by_caller(self) -> Self {
        Self { is_callers_fault: true, ..self }
    }

    pub(crate) fn request(message: impl Into<Message>) -> Self {
        Self::new(ErrorKind::InvalidRequest, message)
    }

    pub(crate) fn file(path: &Path, message: impl Into<Message>) -> Self {
        let message = message.into();
        Self::new(ErrorKind::InvalidFile, message!("{}: {}", path, message))
    }

    pub(crate) fn unreadable(path: &Path, error: std::io::Error) -> Self {
        Self::file(path, format_args!("cannot be read: {error}"))
    }

    pub(crate) fn io(message: impl Into<Message>) -> Self {
        Self::new(ErrorKind::Io, message)
    }

    pub(crate) fn device(message: impl Into<Message>) -> Self {
        Self::new(ErrorKind::Device, message)
    }
}

impl Spell for Error {
    fn spell(&self, audience: Audience) -> String {
        self.message.spell(audience)
    }
}
