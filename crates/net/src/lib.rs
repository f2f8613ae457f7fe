//! The HTTP client of every Counterfoil source: a time limit on each request, a size limit on each
//! answer, and no part of a URL but its host in any message.

mod pace;
mod secrets;
mod vitals;
#[cfg(feature = "simulation")]
pub mod wire;

pub use pace::{Load, Pace, Turn};
pub use reqwest::{self, Method, RequestBuilder, Response, StatusCode};
pub use secrets::basic_credential;
pub use url::Url;
pub use vitals::{EndpointReport, Vitals};

use counterfoil_core::{Error, Result, causes};
use reqwest::header::{HeaderMap, HeaderName};
use secrets::Secrets;
use std::time::Duration;

const MOST_REDIRECTS: usize = 4;
/// A message quotes at most this many characters of what a server did.
const MOST_CHARACTERS_SHOWN: usize = 400;

/// A server, by a URL that may hold a key.
#[derive(Clone)]
pub struct Remote {
    http: reqwest::Client,
    url: Url,
    /// What it is and where, such as "the node at example.org".
    label: String,
    secrets: Secrets,
    headers: HeaderMap,
    #[cfg(feature = "simulation")]
    timeout: Duration,
    /// How it has been answering.
    pub vitals: Vitals,
}

/// Why a request gave no whole answer.
#[derive(Debug)]
pub enum Trouble {
    /// The answer is larger than this many bytes.
    TooLarge(usize),
    /// The server took the request, and then too long over it.
    TimedOut,
    /// The connection failed.
    Transport(reqwest::Error),
}

impl From<reqwest::Error> for Trouble {
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() && !error.is_connect() {
            Self::TimedOut
        } else {
            Self::Transport(error.without_url())
        }
    }
}

impl std::fmt::Display for Trouble {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::TooLarge(bytes) => write!(f, "sent an answer larger than {} MiB", bytes >> 20),
            Self::TimedOut => f.write_str("did not answer in time"),
            Self::Transport(error) => write!(f, "did not answer: {}", causes(error)),
        }
    }
}

/// A whole answer.
pub struct Answer {
    /// Its status.
    pub status: StatusCode,
    /// How long it asks us to wait.
    pub retry_after: Option<Duration>,
    /// Its body, decompressed.
    pub body: Vec<u8>,
}

impl Remote {
    /// The server at an `http(s)://` URL. `role` says in messages what it is, such as "node".
    pub fn new(role: &str, url: &str, timeout: Duration) -> Result<Self> {
        Self::following(MOST_REDIRECTS, role, url, timeout)
    }

    /// The same, following at most this many `redirects`.
    pub fn following(redirects: usize, role: &str, url: &str, timeout: Duration) -> Result<Self> {
        let url = Url::parse(url.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let url = url
            .ok_or_else(|| Error::Refused(format!("the {role}'s URL must start with http:// or https://")))?;
        let secrets = Secrets::of(&url);
        choose_tls_provider();
        // A key in a header or a path must not follow a redirect to another host, port or scheme.
        let origin = url.origin();
        let redirects = reqwest::redirect::Policy::custom(move |attempt| {
            if attempt.url().origin() == origin && attempt.previous().len() <= redirects {
                attempt.follow()
            } else {
                attempt.stop()
            }
        });
        let mut http = reqwest::Client::builder()
            .redirect(redirects)
            .timeout(timeout)
            .connect_timeout(Duration::from_secs(10));
        if url.scheme() == "http" {
            // Loading the system's certificates costs more than the rest of a start.
            http = http.tls_certs_only([]);
        }
        let http = http
            .build()
            .map_err(|error| Error::Refused(format!("cannot set up HTTP: {}", causes(&error))))?;
        let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
        let label = format!("the {role} at {}{port}", url.host_str().unwrap_or_default());
        Ok(Self {
            http,
            vitals: Vitals::new(label.clone()),
            label,
            url,
            secrets,
            headers: HeaderMap::new(),
            #[cfg(feature = "simulation")]
            timeout,
        })
    }

    /// Takes `user:password@` out of the URL, and returns the password, or the user if there is none.
    pub fn take_token(&mut self) -> Option<String> {
        let token =
            Some(self.url.password().unwrap_or(self.url.username())).filter(|token| !token.is_empty())?;
        let token = percent_encoding::percent_decode_str(token).decode_utf8_lossy().into_owned();
        let _ = self.url.set_password(None).and(self.url.set_username(""));
        self.hide(&token);
        Some(token)
    }

    /// Keeps `secret` out of messages too.
    pub fn hide(&mut self, secret: &str) {
        self.secrets.add(secret);
    }

    /// Sends this header with each request, and keeps its value out of messages.
    pub fn add_header(&mut self, name: &str, value: &str) -> Result<()> {
        let header = name.trim().parse::<HeaderName>().ok().zip(value.trim().parse().ok());
        let (name, parsed) = header.ok_or_else(|| {
            Error::Refused(format!("the header `{name}` has a character that HTTP does not allow"))
        })?;
        self.headers.insert(name, parsed);
        self.secrets.add_header(value.trim());
        Ok(())
    }

    /// A request to the URL, with `route` after its path and `query` after its own.
    pub fn request(&self, method: Method, route: &str, query: Option<&str>) -> RequestBuilder {
        let mut url = self.url.clone();
        if !route.is_empty() {
            url.set_path(&format!("{}/{route}", self.url.path().trim_end_matches('/')));
        }
        if let Some(query) = query {
            url.set_query(Some(&self.url.query().map_or(query.to_owned(), |own| format!("{own}&{query}"))));
        }
        self.http.request(method, url).headers(self.headers.clone())
    }

    /// `what` the server did, as one short line that is safe to show.
    pub fn describe(&self, what: impl ToString) -> String {
        // The last cut comes after the secrets are hidden, so that it cannot leave a part of one.
        let what: String = what.to_string().chars().take(MOST_CHARACTERS_SHOWN * 10).collect();
        let what = self.secrets.redact(&what).replace(char::is_control, " ");
        let what: String = what.chars().take(MOST_CHARACTERS_SHOWN).collect();
        format!("{} {}", self.label, what.trim_end())
    }

    /// The same for a failure, which also counts in its vitals.
    pub fn blame(&self, what: impl ToString) -> String {
        let text = self.describe(what);
        self.vitals.failed(text.clone());
        text
    }

    /// The error for `what` the server did, where waiting is the cure.
    pub fn unavailable(&self, what: impl ToString) -> Error {
        Error::Unavailable(self.blame(what))
    }

    /// Sends `request`, and waits for the start of its answer.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, Trouble> {
        let (request, began_at) = (request.build()?, tokio::time::Instant::now());
        #[cfg(feature = "simulation")]
        if let Some(passage) = wire::intercept(&request) {
            let response = tokio::time::timeout(self.timeout, passage).await;
            self.vitals.asked(began_at.elapsed());
            return response.unwrap_or(Err(Trouble::TimedOut));
        }
        let response = self.http.execute(request).await;
        self.vitals.asked(began_at.elapsed());
        if let Some(status) = response
            .as_ref()
            .ok()
            .map(Response::status)
            .filter(|status| status.is_server_error() || *status == 429)
        {
            self.blame(format!("answered {status}"));
        }
        Ok(response?)
    }

    /// Sends `request`, and reads at most `most_bytes` of its answer.
    pub async fn fetch(&self, request: RequestBuilder, most_bytes: usize) -> Result<Answer, Trouble> {
        read(self.send(request).await?, most_bytes).await
    }
}

/// Has TLS use `ring`. Another part of the program may have chosen a provider already, which is as good.
pub fn choose_tls_provider() {
    #[allow(deprecated, reason = "the alternative, aws-lc, adds minutes to the build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// Reads at most `most_bytes` of `response`.
pub async fn read(mut response: Response, most_bytes: usize) -> Result<Answer, Trouble> {
    let announced_bytes = response.content_length().unwrap_or(0) as usize;
    if announced_bytes > most_bytes {
        return Err(Trouble::TooLarge(most_bytes));
    }
    let mut body = Vec::with_capacity(announced_bytes);
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > most_bytes {
            return Err(Trouble::TooLarge(most_bytes));
        }
        body.extend_from_slice(&chunk);
    }
    let retry_after =
        response.headers().get("retry-after").and_then(|value| parse_retry_after(value.to_str().ok()?));
    Ok(Answer { status: response.status(), retry_after, body })
}

/// `Retry-After` is whole seconds, or an HTTP date.
fn parse_retry_after(text: &str) -> Option<Duration> {
    let until =
        |time: std::time::SystemTime| time.duration_since(std::time::SystemTime::now()).unwrap_or_default();
    text.trim().parse().map(Duration::from_secs).or_else(|_| httpdate::parse_http_date(text).map(until)).ok()
}
