//! An error as a response, with mold's codes and in either API's shape.

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Serialize;

use crate::base::message::{Audience, Message, Spell, message};
use crate::pool::SubmitError;
use crate::{Error, ErrorKind};

/// A message may quote a request, which may be huge.
const MAX_CHARACTERS: usize = 1000;

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub code: &'static str,
    /// The message for the client, which is not shown the server's folders.
    pub message: String,
    /// The same, with flags in place of fields.
    pub for_command: String,
    /// The message for the operator, with whole paths. It may quote the prompt.
    pub for_log: String,
    retry_seconds: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub struct MoldError {
    error: String,
    code: &'static str,
}

#[derive(Serialize, JsonSchema)]
pub struct OpenAiError {
    error: OpenAiErrorDetail,
}

#[derive(Serialize, JsonSchema)]
struct OpenAiErrorDetail {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: String,
}

impl Failure {
    pub fn new(status: StatusCode, code: &'static str, message: impl Into<Message>) -> Self {
        let text = message.into();
        let [message, for_command, for_log] = [Audience::Client, Audience::RemoteCommand, Audience::JobFile]
            .map(|to| text.spell(to).chars().take(MAX_CHARACTERS).collect());
        Self { status, code, message, for_command, for_log, retry_seconds: None }
    }

    pub fn invalid(message: impl Into<Message>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "VALIDATION_ERROR", message)
    }

    pub fn absent(message: impl Into<Message>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NOT_FOUND", message)
    }

    /// OpenAI's clients would try again after a 409.
    pub fn cancelled() -> Self {
        Self::new(StatusCode::GONE, "CANCELLED", "the job was cancelled through /api/queue")
    }

    pub fn internal(message: impl Into<Message>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "INFERENCE_ERROR", message)
    }

    pub fn busy(message: impl Into<Message>) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "QUEUE_FULL", message).retry_after(1)
    }

    pub fn retry_after(self, seconds: u64) -> Self {
        Self { retry_seconds: Some(seconds), ..self }
    }

    /// Converts the error of a render that had been accepted, so that its request is not to blame.
    pub fn of_render(error: Error) -> Self {
        if error.kind() == ErrorKind::OutOfMemory { error.into() } else { Self::internal(message!("{}", error)) }
    }

    /// Returns as much of the cause as is sure to hold nothing of a prompt.
    pub fn cause_for_log(&self) -> Option<&str> {
        match self.code {
            // A refusal may quote any part of the request, and a prompt may have been sent in any field.
            "VALIDATION_ERROR" | "UNKNOWN_MODEL" => None,
            // What the endpoint said comes in quotes, and may repeat what it was asked.
            "EXPANSION_FAILED" | "EXPANSION_TIMEOUT" => {
                Some(self.for_log.split('"').next()?.trim_end_matches([':', ' ']))
            }
            _ => Some(&self.for_log),
        }
    }

    pub fn for_mold(&self) -> Response {
        self.respond(self.status, MoldError { error: self.message.clone(), code: self.code })
    }

    pub fn for_run(&self) -> Response {
        self.respond(self.status, MoldError { error: self.for_command.clone(), code: self.code })
    }

    pub fn for_openai(&self) -> Response {
        let (status, code) = match self.code {
            // OpenAI's clients try again after a 503, and this would fail again.
            "VALIDATION_ERROR" | "INSUFFICIENT_MEMORY" => (StatusCode::BAD_REQUEST, self.code),
            "UNKNOWN_MODEL" => (StatusCode::NOT_FOUND, "MODEL_NOT_FOUND"),
            "UNAUTHORIZED" => (self.status, "INVALID_API_KEY"),
            code => (self.status, code),
        };
        let kind = if status.is_server_error() { "server_error" } else { "invalid_request_error" };
        let error =
            OpenAiErrorDetail { message: self.message.clone(), r#type: kind, param: None, code: code.to_lowercase() };
        self.respond(status, OpenAiError { error })
    }

    fn respond(&self, status: StatusCode, body: impl Serialize) -> Response {
        let retry = self.retry_seconds.map(|seconds| [(header::RETRY_AFTER, seconds)]);
        (status, retry, Json(body)).into_response()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let message = message!("{}", error);
        match error.kind() {
            _ if error.is_callers_fault => Self::invalid(message),
            ErrorKind::OutOfMemory => Self::new(StatusCode::SERVICE_UNAVAILABLE, "INSUFFICIENT_MEMORY", message),
            ErrorKind::Device => Self::new(StatusCode::SERVICE_UNAVAILABLE, "GPU_UNAVAILABLE", message),
            ErrorKind::Expansion => Self::new(StatusCode::BAD_GATEWAY, "EXPANSION_FAILED", message),
            ErrorKind::ExpansionTimeout => Self::new(StatusCode::GATEWAY_TIMEOUT, "EXPANSION_TIMEOUT", message),
            _ => Self::internal(message),
        }
    }
}

impl From<SubmitError> for Failure {
    fn from(error: SubmitError) -> Self {
        match error {
            SubmitError::Full(waiting) => Self::busy(format!("the queue is full, with {waiting} waiting. Try again")),
            SubmitError::Unfit(error) => error.into(),
        }
    }
}

/// The middleware, which knows the route, turns this response into that API's shape.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, axum::Extension(self)).into_response()
    }
}
