//! An archive's store, in memory, which now and then fails or loses a reply.

use crate::fate::{Fate, Trouble};
use counterfoil_core::async_trait;
use futures::stream::BoxStream;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result, memory::InMemory, path::Path,
};
use std::fmt;

/// It is called on another thread, but only while the simulation's own waits for it.
pub struct Bucket(pub Fate, pub InMemory);

impl Bucket {
    fn mishap(&self, what: &'static str) -> Result<()> {
        if !(self.0.strikes(Trouble::ProviderFault) && self.0.one_in(3)) {
            return Ok(());
        }
        self.0.count(what);
        Err(Error::Generic { store: "bucket", source: what.into() })
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the bucket")
    }
}

impl fmt::Debug for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[async_trait]
impl ObjectStore for Bucket {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.mishap("archive outage")?;
        let result = self.1.put_opts(path, payload, options).await?;
        self.0.count("upload");
        self.mishap("lost reply of the archive").map(|()| result)
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.mishap("archive outage")?;
        options.range.iter().for_each(|_| self.0.count("read of the archive"));
        self.1.get_opts(path, options).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.1.put_multipart_opts(path, options).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.1.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.1.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.1.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.1.copy_opts(from, to, options).await
    }
}
