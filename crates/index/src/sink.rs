//! An index as the sink of the pipeline that fills it.

use crate::{Index, store::writer::Writer};
use counterfoil_core::{
    Checkpoint, Error, Gather, Head, Result, Sink, SinkProfile, async_trait, records::Records,
};
use std::{sync::Arc, time::Duration};

/// An index as the sink of the pipeline that fills it.
pub struct IndexSink(pub(crate) Index);

impl IndexSink {
    async fn change(
        &self,
        checkpoint: &Checkpoint,
        change: impl FnOnce(&mut Writer, &Checkpoint) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let next = checkpoint.clone();
        self.0
            .write(None, move |writer| change(writer, &next))
            .await?
            .ok_or_else(|| Error::stale_writer(&checkpoint.pipeline))
    }
}

impl From<Index> for IndexSink {
    fn from(index: Index) -> Self {
        Self(index)
    }
}

#[async_trait]
impl Sink for IndexSink {
    type Batch = Records;

    async fn load(&mut self, _: &str) -> Result<Option<Checkpoint>> {
        let index = self.0.clone();
        self.0.0.keeper.run(move |_| index.stored()).await
    }

    async fn claim(&mut self, first: &Checkpoint) -> Result<()> {
        let (index, asked) = (self.0.clone(), first.clone());
        let listing = self.0.0.keeper.run(move |_| {
            let Some(archive) = &index.0.archive else { return Ok(None) };
            match archive.listing(&mut archive.progress.lock()) {
                // What has history of its own goes on with that, and can serve the tip meanwhile.
                Err(error) if error.is_transient() && index.stored()?.is_some() => Ok(None),
                listing => listing?.map(|listing| listing.expect(&asked).map(|()| listing)).transpose(),
            }
        });
        let listing = listing.await?;
        let adopt = move |writer: &mut Writer| match listing.map(|listing| writer.adopt(&listing, true)) {
            Some(Err(error)) if !error.is_transient() || writer.snapshot.heights.is_empty() => Err(error),
            _ => Ok(()),
        };
        self.0.write(Some(first.clone()), adopt).await.map(drop)
    }

    async fn commit(&mut self, batch: Records, checkpoint: &Checkpoint) -> Result<()> {
        self.change(checkpoint, move |writer, checkpoint| writer.apply(&batch, checkpoint)).await
    }

    async fn rollback(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let rewinds = self.0.snapshot().map(|snapshot| snapshot.network.rewinds.len());
        let undone = self.change(checkpoint, Writer::undo).await;
        if rewinds.ok() != Some(checkpoint.network.rewinds.len()) {
            *self.0.0.prepared.lock() = Default::default();
        }
        undone
    }

    async fn observe(&mut self, head: Option<Head>) {
        let index = self.0.clone();
        let observed = self.0.0.keeper.run(move |keeper| {
            let mut writer = keeper.writer.lock();
            let Some(Writer { snapshot, .. }) = writer.as_mut() else {
                index.0.refusal.lock().get_or_insert_with(|| "it stopped before it held anything".into());
                return Ok(());
            };
            let tip_height =
                head.map_or(0, |head| head.tip_height).max(snapshot.heights.end.saturating_sub(1));
            if std::mem::replace(&mut snapshot.head.tip_height, tip_height) != tip_height {
                index.0.snapshots.send_replace(Some(Arc::new(snapshot.clone())));
            }
            Ok(())
        });
        // Nothing in it can fail.
        let _ = observed.await;
    }

    fn profile(&self) -> SinkProfile {
        // A backfill's commits are large enough to be sealed at once, and never pass through the manifest.
        let gather = Gather {
            bytes: self.0.0.tuning.segment_bytes / 8 * 9,
            linger: Duration::from_secs(2),
            ..Gather::default()
        };
        SinkProfile { keeps_quiet_blocks: true, gather, ..SinkProfile::default() }
    }
}
