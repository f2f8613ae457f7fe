//! Readers' queries.

use super::server::Server;
use crate::{
    pool::Pool,
    shared::{CHECKPOINTS, literal},
    sql::{Dialect, too_slow, unreadable},
};
use counterfoil_core::{
    Error, Result, async_trait,
    table::{Select, Selected, TableReader},
};

/// A query is repeated if a commit came in the middle of it, at most this often.
const MOST_ATTEMPTS: usize = 8;

pub(crate) struct Reader {
    server: Server,
    pool: Pool<()>,
}

impl Reader {
    pub fn new(url: &str) -> Result<Self> {
        let mut server = Server::parse(url)?;
        server.client.set_setting("max_execution_time", Select::TIME_LIMIT.as_secs().to_string());
        server.client.set_setting("readonly", "2");
        Ok(Self { server, pool: Pool::new() })
    }

    async fn receipt(&self, pipeline: &str) -> Result<(String, String)> {
        let (table, pipeline) = (self.server.name(CHECKPOINTS), literal(pipeline));
        let sql = format!(
            "SELECT argMax(receipt, version), toString(max(version)) FROM {table} WHERE pipeline = {pipeline}"
        );
        self.server.row(&sql).await.ok().flatten().ok_or_else(unreadable)
    }
}

#[async_trait]
impl TableReader for Reader {
    async fn select(&self, select: Select) -> Result<Selected> {
        let _turn = self.pool.take().await?;
        let (sql, parameters) = Dialect::ClickHouse.query(&select, &self.server.name(&select.schema.name));
        let mut before = self.receipt(&select.pipeline).await?;
        for _ in 0..MOST_ATTEMPTS {
            let rows = self.server.read(&select.schema, &sql, &parameters, Select::MOST_BYTES).await;
            let rows = rows.map_err(|error| {
                if error.to_string().contains("Code: 159.") { too_slow() } else { unreadable() }
            })?;
            let after = self.receipt(&select.pipeline).await?;
            if std::mem::replace(&mut before, after) == before {
                let receipt = Some(before.0).filter(|receipt| !receipt.is_empty());
                return Ok(Selected {
                    is_cut: rows.size_bytes() >= Select::MOST_BYTES,
                    rows: rows.finish(),
                    receipt,
                });
            }
        }
        Err(Error::Unavailable("the table kept changing during the query. Try again".into()))
    }
}
