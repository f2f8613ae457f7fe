//! An index's sealed files in an S3-compatible store.
//!
//! Objects are never changed, and each has a name of its own. One more object, the [listing](sync), says which of
//! them make up the archive, and is only ever replaced by a conditional write.

mod cache;
pub(crate) mod sync;

use crate::store::file::Blob;
use cache::Cache;
use counterfoil_core::{Error, Result, causes};
use counterfoil_net::Url;
use object_store::{
    BackoffConfig, ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig,
    aws::{AmazonS3Builder, AmazonS3ConfigKey},
    buffered::BufWriter,
    path::Path,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::{
    io,
    sync::{Arc, LazyLock},
    time::Duration,
};
use tokio::{
    io::AsyncWriteExt,
    runtime::{Builder, Handle, Runtime, RuntimeFlavor},
};

const UPLOAD_PART_BYTES: usize = 16 << 20;
/// A read holds up a consumer, so it is given up sooner than an upload.
const READ_TIME_LIMIT: Duration = Duration::from_secs(5);
const UPLOAD_TIME_LIMIT: Duration = Duration::from_secs(300);

/// The index reads its files with blocking calls, so the store's requests run on a thread of their own.
static REQUESTS: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(1).enable_all().build().expect("the system can start threads")
});

/// Where an index keeps its sealed files.
pub struct Archive {
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    /// The URL with no query.
    label: String,
    secrets: Vec<String>,
    /// Whether the index only reads it.
    pub(crate) is_replica: bool,
    /// The most room that the index may take on the local disk for files that the store has.
    pub(crate) local_bytes: u64,
    cache: Cache,
    /// Why the last request failed, if it did. Reads fail at once meanwhile, and the next sync finds out more.
    outage: Mutex<Option<String>>,
    /// Held for a whole sync.
    pub(crate) progress: Mutex<sync::Progress>,
    pub(crate) report: Mutex<ArchiveReport>,
}

/// How an index stands with its archive.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ArchiveReport {
    /// The last height that the archive holds.
    pub archived_height: Option<u64>,
    /// What is wrong, if anything.
    pub reason: Option<String>,
}

/// One file in the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Object {
    pub name: Arc<str>,
    pub bytes: u64,
}

impl Archive {
    /// The archive at `s3://BUCKET/PREFIX`. The query may have `endpoint`, `region`, and `auth=instance` or
    /// `auth=none`. `variable` gives AWS's usual variables, such as `AWS_ACCESS_KEY_ID`. Nothing is sent yet.
    pub fn new(
        url: &str,
        local_bytes: u64,
        is_replica: bool,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let refuse = |why: &str| {
            Error::Refused(format!(
                "{why}. Write it like s3://bucket/prefix?endpoint=https://host&region=eu-west-1"
            ))
        };
        let url = Url::parse(url.trim()).ok().filter(|url| url.scheme() == "s3" && url.username().is_empty());
        let url = url.ok_or_else(|| {
            refuse("this is not an archive's URL. Its keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        })?;
        let bucket = url.host_str().ok_or_else(|| refuse("the archive's URL has no bucket"))?;
        let (mut builder, mut secrets) = (AmazonS3Builder::from_env().with_bucket_name(bucket), Vec::new());
        for name in [
            "AWS_ACCESS_KEY_ID",
            "AWS_SECRET_ACCESS_KEY",
            "AWS_SESSION_TOKEN",
            "AWS_REGION",
            "AWS_ENDPOINT_URL",
        ] {
            if let Some((key, value)) = name.to_lowercase().parse().ok().zip(variable(name)) {
                secrets.extend(
                    (!name.ends_with("REGION") && !name.ends_with("URL") && !value.is_empty())
                        .then(|| value.clone()),
                );
                builder = builder.with_config(key, value.trim());
            }
        }
        let mut has_credentials = builder.get_config_value(&AmazonS3ConfigKey::AccessKeyId).is_some();
        for (name, value) in url.query_pairs() {
            has_credentials |= name == "auth";
            builder = match (&*name, &*value) {
                ("endpoint", endpoint) => builder.with_config(AmazonS3ConfigKey::S3Endpoint, endpoint),
                ("region", region) => builder.with_region(region),
                ("auth", "instance") => builder,
                ("auth", "none") => builder.with_skip_signature(true),
                _ => {
                    return Err(refuse(
                        "the archive's URL takes only `endpoint`, `region`, and `auth=instance` or `auth=none`",
                    ));
                }
            };
        }
        if !has_credentials {
            return Err(Error::Refused(
                "the archive needs keys. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or add ?auth=instance to use \
                 this machine's role"
                    .into(),
            ));
        }
        counterfoil_net::choose_tls_provider();
        let options = ClientOptions::new().with_allow_http(true).with_timeout(UPLOAD_TIME_LIMIT);
        let retry =
            RetryConfig { max_retries: 2, retry_timeout: READ_TIME_LIMIT, backoff: BackoffConfig::default() };
        let store = builder
            .with_client_options(options)
            .with_retry(retry)
            .build()
            .map_err(|error| refuse(&causes(&error)))?;
        Ok(Self {
            prefix: Path::from_url_path(url.path())
                .map_err(|_| refuse("the archive's prefix has an empty or a hidden part"))?,
            label: format!("s3://{bucket}{}", url.path()),
            secrets,
            ..Self::in_store(Arc::new(store), local_bytes, is_replica)
        })
    }

    /// The archive that is all of `store`, which must have conditional writes.
    pub fn in_store(store: Arc<dyn ObjectStore>, local_bytes: u64, is_replica: bool) -> Self {
        Self {
            label: store.to_string(),
            store,
            prefix: Path::default(),
            secrets: Vec::new(),
            is_replica,
            local_bytes,
            // The other half is for the newest files that the archiver wrote itself.
            cache: Cache::new(if is_replica { local_bytes } else { local_bytes / 2 }),
            outage: Mutex::default(),
            progress: Mutex::default(),
            report: Mutex::default(),
        }
    }

    fn path(&self, name: &str) -> Path {
        self.prefix.parts().chain(Path::from(name).parts()).collect()
    }

    /// Blocks until `request` has ended.
    fn wait<T: Send + 'static>(
        &self,
        limit: Duration,
        request: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = std::sync::mpsc::sync_channel(1);
        REQUESTS.spawn(async move { sender.send(tokio::time::timeout(limit, request).await).is_ok() });
        let outcome = match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
            Ok(RuntimeFlavor::MultiThread) => tokio::task::block_in_place(|| receiver.recv()),
            _ => receiver.recv(),
        };
        let cause = match outcome {
            Ok(Ok(Ok(value))) => return Ok(value),
            Ok(Ok(Err(error))) => causes(&error),
            _ => format!("it did not answer in {} s", limit.as_secs()),
        };
        let cause =
            self.secrets.iter().fold(cause, |cause, secret| cause.replace(secret, "***")).replace('\n', " ");
        let text = format!("the archive at {} cannot be used: {cause:.400}", self.label);
        *self.outage.lock() = Some(text.clone());
        Err(Error::Unavailable(text))
    }

    /// Fills `out` from `offset` of `object`, through the cache in `folder`.
    pub(crate) fn read(
        &self,
        folder: &std::path::Path,
        object: &Object,
        out: &mut [u8],
        offset: u64,
    ) -> io::Result<()> {
        self.cache.read(folder, object, out, offset, |range| {
            self.outage.lock().clone().map_or(Ok(()), |cause| Err(io::Error::other(cause)))?;
            let (store, path) = (self.store.clone(), self.path(&object.name));
            self.wait(READ_TIME_LIMIT, async move { store.get_range(&path, range).await })
                .map_err(io::Error::other)
        })
    }

    /// Stores `file` under a new name that begins with `stem`.
    fn upload(&self, stem: &str, file: &Blob) -> Result<Object> {
        let unreadable = |error| Error::Unavailable(format!("cannot read {stem} to archive it: {error}"));
        let object = Object {
            name: format!("{stem}-{:016x}", fastrand::u64(..)).into(),
            bytes: file.size_bytes().map_err(unreadable)?,
        };
        let mut writer =
            BufWriter::with_capacity(self.store.clone(), self.path(&object.name), UPLOAD_PART_BYTES)
                .with_max_concurrency(2);
        for offset in (0..object.bytes).step_by(UPLOAD_PART_BYTES) {
            let mut part = vec![0; UPLOAD_PART_BYTES.min((object.bytes - offset) as usize)];
            file.read_exact_at(&mut part, offset).map_err(unreadable)?;
            writer =
                self.wait(UPLOAD_TIME_LIMIT, async move { writer.put(part.into()).await.map(|()| writer) })?;
        }
        let generic = |error: io::Error| object_store::Error::Generic { store: "S3", source: error.into() };
        self.wait(UPLOAD_TIME_LIMIT, async move { writer.shutdown().await.map_err(generic) }).map(|()| object)
    }
}
