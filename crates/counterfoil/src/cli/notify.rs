//! Sending webhooks from the outbox: in order, at least once, and signed as Standard Webhooks says.

use base64::{Engine, prelude::BASE64_STANDARD};
use counterfoil::{
    Error, Health, Shutdown,
    sinks::{Errand, Message, TableSink},
    table::TablePlan,
};
use counterfoil_net::{Method, Remote};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use std::time::{Duration, UNIX_EPOCH};
use tokio::time::{Instant, sleep, timeout};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// A receiver's own `Retry-After` is obeyed up to this.
const LONGEST_HINT: Duration = Duration::from_secs(600);
/// The backlog is counted at most this often.
const COUNT_INTERVAL: Duration = Duration::from_secs(1);
const SINK_TIME_LIMIT: Duration = Duration::from_secs(120);

/// Who is told of one table's rows.
#[derive(Clone)]
pub struct Receiver {
    pub table: String,
    pub url: String,
    remote: Remote,
    key: Vec<u8>,
}

impl Receiver {
    pub fn read_secret(secret: &str) -> Result<Vec<u8>, &'static str> {
        let key = BASE64_STANDARD
            .decode(secret.trim().trim_start_matches("whsec_"))
            .ok()
            .filter(|key| key.len() >= 16);
        key.ok_or("a secret is `whsec_` and then 16 or more random bytes in base64. Make one with `echo whsec_$(openssl rand -base64 32)`")
    }

    pub fn new(table: &str, url: &str, key: Vec<u8>) -> Result<Self, Error> {
        // A redirect would turn the POST into a GET, and its 200 would pass for delivery.
        let remote = Remote::following(0, "receiver", url, REQUEST_TIMEOUT)?;
        Ok(Self { table: table.to_owned(), url: url.trim().to_owned(), remote, key })
    }

    /// Fails with the reason, and with how long the receiver asks us to wait.
    async fn post(&self, Message { id, body, .. }: &Message) -> Result<(), (String, Option<Duration>)> {
        let timestamp = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().to_string();
        let request = (self.remote.request(Method::POST, "", None))
            .header("content-type", "application/json")
            .header("webhook-signature", signature(&self.key, id, &timestamp, body))
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp);
        let response = self
            .remote
            .send(request.body(body.clone()))
            .await
            .map_err(|trouble| (self.remote.describe(trouble), None))?;
        // The status decides. The body is read only so that the connection can be used again.
        let (status, answer) = (response.status(), counterfoil_net::read(response, 64 << 10).await);
        let hint = answer.ok().and_then(|answer| answer.retry_after);
        if status.is_success() {
            Ok(())
        } else {
            Err((self.remote.describe(format!("answered {status}")), hint))
        }
    }
}

fn signature(key: &[u8], id: &str, timestamp: &str, body: &str) -> String {
    let mac = Hmac::<Sha256>::new_from_slice(key).expect("a key of any length will do");
    format!(
        "v1,{}",
        BASE64_STANDARD.encode(mac.chain_update(format!("{id}.{timestamp}.{body}")).finalize().into_bytes())
    )
}

/// The sending of one receiver's queue, beside its pipeline and with a connection of its own.
pub struct Sender {
    pub receiver: Receiver,
    pub sink: Box<dyn TableSink>,
    pub health: Health,
}

impl Sender {
    /// Sends until `stop`. Once the pipeline `has_ended`, it ends at an empty queue or at the first failure.
    pub async fn run(mut self, has_ended: Shutdown, stop: Shutdown) {
        let Some(queue) = self.queue(&has_ended).await else { return };
        let (health, mut news) = (self.health.clone(), self.health.news());
        let mut errand =
            Errand { pipeline: health.name().into(), queue: queue.clone(), delivered: None, counts: true };
        let (mut failures, mut next_attempt_at, mut next_count_at) = (0, Instant::now(), Instant::now());
        while health.is_writer() {
            let (began_at, is_last) = (Instant::now(), has_ended.is_cancelled());
            (errand.counts, news) = (began_at >= next_count_at, news.resubscribe());
            let fetched =
                timeout(SINK_TIME_LIMIT, self.sink.outbox(errand.clone())).await.ok().and_then(Result::ok);
            if errand.counts {
                next_count_at = began_at + COUNT_INTERVAL.max(began_at.elapsed() * 50);
            }
            // A sink that is down shows in the pipeline's own health.
            errand.delivered.take_if(|_| fetched.is_some());
            let (is_fetched, (messages, backlog)) = (fetched.is_some(), fetched.unwrap_or_default());
            health.update_hook(&queue, |hook| hook.backlog = backlog.unwrap_or(hook.backlog));
            if stop.is_cancelled() || is_last && (messages.is_empty() || failures > 0) {
                return;
            }
            if is_fetched && messages.is_empty() {
                has_ended.run_until_cancelled(news.recv()).await;
            } else if !is_fetched || Instant::now() < next_attempt_at {
                let wait = if is_fetched {
                    COUNT_INTERVAL.min(next_attempt_at - Instant::now())
                } else {
                    COUNT_INTERVAL
                };
                has_ended.run_until_cancelled(sleep(wait)).await;
                continue;
            }
            for message in &messages {
                match stop.run_until_cancelled(self.receiver.post(message)).await {
                    Some(Ok(())) => {
                        (errand.delivered, failures) = (Some(message.order), 0);
                        health.update_hook(&queue, |hook| {
                            (hook.backlog, hook.delivered, hook.reason) =
                                (hook.backlog.saturating_sub(1), hook.delivered + 1, None);
                        });
                    }
                    Some(Err((reason, hint))) => {
                        (failures == 0).then(|| {
                            tracing::warn!("{}: webhooks of `{queue}` wait, because {reason}", health.name())
                        });
                        let wait = (FIRST_WAIT * (1 << failures.min(16))).min(LONGEST_WAIT);
                        next_attempt_at =
                            Instant::now() + wait.max(hint.unwrap_or_default().min(LONGEST_HINT));
                        failures += 1;
                        health.update_hook(&queue, |hook| hook.reason = Some(reason));
                        break;
                    }
                    None => break,
                }
            }
        }
    }

    /// The name of the receiver's queue, once this process is the writer.
    async fn queue(&mut self, has_ended: &Shutdown) -> Option<String> {
        let digest = TablePlan::receiver_digest(&self.receiver.url);
        loop {
            let is_last = has_ended.is_cancelled();
            if self.health.is_writer()
                && let Ok(Ok(Some(stored))) =
                    timeout(SINK_TIME_LIMIT, self.sink.load(self.health.name())).await
            {
                let mut hooks = stored.question.hooks.into_iter();
                return Some(
                    hooks
                        .find(|(_, hook)| {
                            hook.table == self.receiver.table && hook.receiver_digest == digest
                        })?
                        .0,
                );
            }
            (!is_last).then_some(())?;
            has_ended.run_until_cancelled(sleep(FIRST_WAIT)).await;
        }
    }
}
