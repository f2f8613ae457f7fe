//! Answers and refusals.

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use counterfoil_core::Error;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};

/// Answers that clients have not finished reading hold at most this much, in all.
const UNREAD_KIB: usize = 256 << 10;
/// Smaller answers go straight into the socket's own buffer.
const SMALL_BYTES: usize = 32 << 10;

static ROOM: Semaphore = Semaphore::const_new(UNREAD_KIB);

/// An error as `{"error", "code"}`.
pub(crate) struct Refusal(StatusCode, Value);

impl Refusal {
    pub fn new(status: StatusCode, code: &str, message: impl ToString) -> Self {
        Self(status, json!({"error": message.to_string(), "code": code}))
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "VALIDATION_ERROR", message)
    }

    pub fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NOT_FOUND", message)
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.1[key] = value.into();
        self
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(_) => Self::invalid(error),
            Error::Unanchored => Self::new(
                StatusCode::CONFLICT,
                "UNANCHORED",
                "the index does not confirm the block that the read is anchored on",
            ),
            _ if error.is_transient() => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, "CHAIN_DATA_UNAVAILABLE", error)
            }
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL_ERROR", error),
        }
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let retry = (self.0 == StatusCode::SERVICE_UNAVAILABLE).then_some([(header::RETRY_AFTER, "1")]);
        (self.0, retry, Json(self.1)).into_response()
    }
}

/// A body that gives its room back once it has been sent, or its connection has gone.
struct Counted(Vec<u8>, #[allow(dead_code, reason = "held for its drop")] SemaphorePermit<'static>);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A 200 with `body`, or a 503 if slow clients hold all the room for large answers.
pub(crate) fn answer(content_type: &'static str, body: Vec<u8>) -> Result<Response, Refusal> {
    let body = match body.capacity() {
        0..SMALL_BYTES => body.into(),
        size => {
            let busy =
                |_| Error::Unavailable("too many large answers are waiting to be read. Try again".into());
            Bytes::from_owner(Counted(
                body,
                ROOM.try_acquire_many((size >> 10).min(UNREAD_KIB) as u32).map_err(busy)?,
            ))
        }
    };
    Ok(([(header::CONTENT_TYPE, content_type), (header::CACHE_CONTROL, "no-store")], body).into_response())
}
