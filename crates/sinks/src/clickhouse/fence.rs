//! Keeping an older writer's requests from landing.
//!
//! ClickHouse has no lock that expires. Instead, each start takes an *epoch* above all before it, and
//! every query carries its writer's epoch in the `log_comment` setting. A constraint on each table then
//! refuses inserts from this pipeline's earlier epochs, and no one else's.

use super::server::Server;
use crate::shared::{literal, quoted};
use counterfoil_core::{Error, Result};
use std::time::Duration;

const CONSTRAINT_PREFIX: &str = "_counterfoil_fence_";

/// One start of one pipeline's writer.
#[derive(Clone)]
pub(super) struct Fence {
    pub pipeline: String,
    /// A counter in the high half. The low half is random, to order writers that start together.
    pub epoch: u64,
}

impl Fence {
    /// A fence above `newest_epoch`.
    pub fn above(pipeline: &str, newest_epoch: u64) -> Self {
        Self {
            pipeline: pipeline.to_owned(),
            epoch: ((newest_epoch >> 32) + 1) << 32 | u64::from(fastrand::u32(..)),
        }
    }

    /// What this writer's queries carry. Later epochs sort after it.
    pub fn tag(&self) -> String {
        format!("counterfoil {} {:016x}", self.pipeline, self.epoch)
    }

    fn constraint(&self) -> String {
        quoted(&format!("{CONSTRAINT_PREFIX}{:016x}_{}", self.epoch, self.pipeline))
    }

    /// An SQL condition: `tag` is that of an earlier writer of this pipeline.
    fn is_earlier(&self, tag: &str) -> String {
        format!(
            "(startsWith({tag}, {}) AND {tag} < {})",
            literal(&format!("counterfoil {} ", self.pipeline)),
            literal(&self.tag())
        )
    }

    /// An SQL query for the epochs of the pipeline's fences on `table`.
    pub fn epochs_sql(server: &Server, pipeline: &str, table: &str) -> String {
        let pattern = literal(&format!("{CONSTRAINT_PREFIX}([0-9a-f]{{16}})_{pipeline}[` ]"));
        format!(
            "SELECT reinterpretAsUInt64(reverse(unhex(arrayJoin(extractAll(create_table_query, {pattern}))))) AS epoch \
             FROM system.tables WHERE {}",
            server.is_table("name", table)
        )
    }

    /// Sets this fence on `table`, and takes down the lower ones, which it makes needless. A fence that
    /// arrives late can therefore never let an old writer back in.
    pub async fn raise(&self, server: &Server, table: &str) -> Result<()> {
        let epochs: Vec<u64> = server.rows(&Self::epochs_sql(server, &self.pipeline, table)).await?;
        let lower = epochs.into_iter().filter(|&epoch| epoch < self.epoch);
        let lower = lower.map(|epoch| {
            format!(", DROP CONSTRAINT IF EXISTS {}", Self { epoch, ..self.clone() }.constraint())
        });
        let (constraint, stale) = (self.constraint(), self.is_earlier("toString(getSetting('log_comment'))"));
        let (table, lower) = (server.name(table), lower.collect::<String>());
        server
            .execute(&format!(
                "ALTER TABLE {table} ADD CONSTRAINT IF NOT EXISTS {constraint} CHECK NOT {stale}{lower}"
            ))
            .await
    }

    /// Waits until no query of an earlier writer is running: one that began before the fences went up is
    /// not stopped by them.
    pub async fn drain(&self, server: &Server) -> Result<()> {
        let processes = match &server.cluster {
            Some(cluster) => format!("clusterAllReplicas({}, system.processes)", literal(cluster)),
            None => "system.processes".into(),
        };
        let earlier = self.is_earlier("Settings['log_comment']");
        for _ in 0..25 {
            if server.row::<u64>(&format!("SELECT count() FROM {processes} WHERE {earlier}")).await?
                == Some(0)
            {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
        Err(Error::Unavailable("ClickHouse is still running a query of this pipeline's last writer".into()))
    }
}

/// The pipeline whose fence a violated constraint's message names, if it names one.
pub(super) fn fenced_pipeline(message: &str) -> Option<&str> {
    let (_, rest) = message.split_once(CONSTRAINT_PREFIX)?;
    rest.split_once('_')?.1.split(['`', ' ']).next()
}
