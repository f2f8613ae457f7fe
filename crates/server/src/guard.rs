//! What every request must pass: who sent it, from which page, and how large it is.

use crate::{Server, reply::Refusal};
use axum::{
    body::{Body, BodyDataStream},
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, Method, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use counterfoil_core::Error;
use futures::{StreamExt, TryStreamExt};
use sha2::{Digest, Sha256};
use std::{net::IpAddr, sync::Arc, time::Duration};
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, SemaphorePermit};

/// Room for a filter of 200,000 values.
const MOST_BODY_BYTES: usize = 16 << 20;
/// Parsed, each value of a JSON body takes many times its size.
const MOST_BODY_VALUES: usize = 250_000;
/// The bodies of all requests under way hold at most this much, besides their first few kilobytes.
static BODY_ROOM_KIB: Semaphore = Semaphore::const_new(128 << 10);
const UNCOUNTED_BODY_BYTES: usize = 4 << 10;
const BODY_TIME_LIMIT: Duration = Duration::from_secs(20);
const WASTE_TIME_LIMIT: Duration = Duration::from_secs(2);

pub(crate) async fn guard(State(server): State<Arc<Server>>, request: Request, next: Next) -> Response {
    let allowed = text(request.headers(), "origin")
        .filter(|origin| server.cors.iter().any(|known| known == "*" || known == origin));
    let allowed = allowed.and_then(|origin| HeaderValue::from_str(origin).ok());
    let mut response = admit(&server, request, allowed.is_some(), next).await.into_response();
    let headers = response.headers_mut();
    if !server.cors.is_empty() {
        headers.insert(header::VARY, HeaderValue::from_static("origin"));
    }
    if let Some(origin) = allowed {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    }
    response
}

async fn admit(
    server: &Server,
    request: Request,
    is_allowed_origin: bool,
    next: Next,
) -> Result<Response, Refusal> {
    let (headers, path) = (request.headers(), request.uri().path());
    let forbidden = |why| Err(Refusal::new(StatusCode::FORBIDDEN, "AUTHORIZATION_ERROR", why));
    let host = text(headers, "host").unwrap_or("localhost");
    if text(headers, "origin").is_some_and(|origin| !is_allowed_origin && authority(origin) != host) {
        return forbidden("pages of that origin may not call this server. Add it to `cors`");
    }
    if is_allowed_origin && request.method() == Method::OPTIONS {
        let permissions = [
            (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"),
            (header::ACCESS_CONTROL_ALLOW_HEADERS, "authorization, content-type, last-event-id, x-api-key"),
            (header::ACCESS_CONTROL_MAX_AGE, "600"),
        ];
        return Ok((StatusCode::NO_CONTENT, permissions).into_response());
    }
    // A page whose own name has been pointed at this machine is of the same origin, and only its Host gives it away.
    if server.token.is_none() && !is_own_name(server, host) {
        return forbidden(
            "with no `token`, this server answers only to an IP address, to localhost, and to the hosts in `cors`",
        );
    }
    if server.token.as_ref().is_some_and(|token| !is_open(server, path) && !has_token(headers, token)) {
        let refusal = Refusal::new(
            StatusCode::UNAUTHORIZED,
            "AUTHENTICATION_ERROR",
            "this route needs the server's token",
        );
        // For the status page, a browser then asks for the token as a password.
        let scheme = if path == "/" { "Basic realm=\"Counterfoil\"" } else { "Bearer" };
        return Ok(([(header::WWW_AUTHENTICATE, scheme)], refusal).into_response());
    }
    if request.method() != Method::POST {
        return Ok(next.run(request).await);
    }
    let (parts, body) = request.into_parts();
    let late = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "VALIDATION_ERROR", "the body came too slowly");
    let (body, _room) =
        tokio::time::timeout(BODY_TIME_LIMIT, read(&parts.headers, body)).await.map_err(late)??;
    Ok(next.run(Request::from_parts(parts, body.into())).await)
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("?"))
}

fn authority(origin: &str) -> &str {
    origin.split_once("://").map_or(origin, |(_, authority)| authority)
}

fn is_own_name(server: &Server, host: &str) -> bool {
    let name = |authority: &str| {
        authority.parse::<Authority>().ok().map(|authority| authority.host().to_lowercase())
    };
    name(host).is_some_and(|host| {
        host == "localhost"
            || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || server
                .cors
                .iter()
                .any(|origin| origin == "*" || name(authority(origin)).as_ref() == Some(&host))
    })
}

/// Whether `path` is for anyone. A pipeline with a public table has public news too.
fn is_open(server: &Server, path: &str) -> bool {
    let public = |pipeline: &str| server.tables.get(pipeline).map(|tables| &tables.public);
    match Vec::from_iter(path.split('/').skip(1))[..] {
        ["health" | "ready" | "status.css" | "status.js"] | ["health", _] => true,
        ["pipelines", pipeline, "events"] => public(pipeline).is_some_and(|tables| !tables.is_empty()),
        ["pipelines", pipeline, "tables", table] => {
            public(pipeline).is_some_and(|tables| tables.contains(table))
        }
        _ => false,
    }
}

fn has_token(headers: &HeaderMap, token: &str) -> bool {
    let given = match text(headers, "authorization").and_then(|value| value.split_once(' ')) {
        Some((scheme, given)) if scheme.eq_ignore_ascii_case("bearer") => Some(given.trim().into()),
        Some((scheme, given)) if scheme.eq_ignore_ascii_case("basic") => BASE64_STANDARD
            .decode(given.trim())
            .ok()
            .and_then(|pair| Some(pair.splitn(2, |byte| *byte == b':').nth(1)?.to_vec())),
        // A Portal's clients send their key in a header of its own.
        _ => text(headers, "x-api-key").map(|given| given.trim().into()),
    };
    // As digests, so that not even the token's length shows in the time taken.
    given.is_some_and(|given: Vec<u8>| {
        Sha256::digest(given).as_slice().ct_eq(Sha256::digest(token).as_slice()).into()
    })
}

/// The body, and the room that it takes.
async fn read(headers: &HeaderMap, body: Body) -> Result<(Vec<u8>, Vec<SemaphorePermit<'static>>), Refusal> {
    let too_large = |rest: BodyDataStream| {
        // A client that is cut off while it sends never reads why, so the rest goes to waste for a moment.
        tokio::spawn(tokio::time::timeout(WASTE_TIME_LIMIT, rest.try_for_each(async |_| Ok(()))));
        let limits = format!(
            "a body may be up to {} MiB, with up to {MOST_BODY_VALUES} values",
            MOST_BODY_BYTES >> 20
        );
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "VALIDATION_ERROR", limits)
    };
    if text(headers, "content-length").and_then(|length| length.parse().ok()) > Some(MOST_BODY_BYTES) {
        return Err(too_large(body.into_data_stream()));
    }
    let (mut chunks, mut bytes, mut room, mut room_bytes) =
        (body.into_data_stream(), Vec::new(), Vec::new(), UNCOUNTED_BODY_BYTES);
    let mut values = 0;
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|_| Refusal::invalid("the body was cut off"))?;
        values += chunk.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
        if bytes.len() + chunk.len() > MOST_BODY_BYTES || values > MOST_BODY_VALUES {
            return Err(too_large(chunks));
        }
        bytes.extend_from_slice(&chunk);
        if bytes.capacity() > room_bytes {
            let busy = |_| Error::Unavailable("too many large requests are under way. Try again".into());
            room.push(
                BODY_ROOM_KIB
                    .try_acquire_many((bytes.capacity() - room_bytes).div_ceil(1024) as u32)
                    .map_err(busy)?,
            );
            room_bytes = bytes.capacity();
        }
    }
    Ok((bytes, room))
}
