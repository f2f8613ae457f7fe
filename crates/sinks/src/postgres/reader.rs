//! Readers' queries, in transactions that cannot write.

use super::{
    connection::{Server, Session},
    qualified, tables,
};
use crate::{
    pool::Pool,
    shared::CHECKPOINTS,
    sql::{Dialect, too_slow, unreadable},
};
use counterfoil_core::{
    Result, async_trait,
    table::{Select, Selected, TableReader},
};
use tokio_postgres::{error::SqlState, types::Type};

pub(crate) struct Reader {
    server: Server,
    schema: Option<String>,
    pool: Pool<Session>,
}

impl Reader {
    pub fn new(url: &str, schema: Option<String>) -> Result<Self> {
        Ok(Self { server: Server::parse(url)?, schema, pool: Pool::new() })
    }
}

async fn query(
    Session { client, schema, .. }: &Session,
    select: &Select,
) -> Result<Selected, tokio_postgres::Error> {
    let begin = format!(
        "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL statement_timeout = {}",
        Select::TIME_LIMIT.as_millis()
    );
    let checkpoint = format!("SELECT receipt FROM {} WHERE pipeline = $1", qualified(schema, CHECKPOINTS));
    let (sql, parameters) = Dialect::Postgres.query(select, &qualified(schema, &select.schema.name));
    let pipeline = [(&select.pipeline as _, Type::TEXT)];
    let rows = async {
        let rows =
            client.query_typed_raw(&sql, parameters.iter().map(|(_, text)| (text, Type::TEXT))).await?;
        tables::read(rows, &select.schema, Select::MOST_BYTES).await
    };
    // All four go out together, in this order.
    let ((), checkpoint, rows, ()) = tokio::try_join!(
        biased;
        client.batch_execute(&begin),
        client.query_typed_one(&checkpoint, &pipeline),
        rows,
        client.batch_execute("COMMIT")
    )?;
    Ok(Selected {
        is_cut: rows.size_bytes() >= Select::MOST_BYTES,
        rows: rows.finish(),
        receipt: checkpoint.try_get(0)?,
    })
}

#[async_trait]
impl TableReader for Reader {
    async fn select(&self, select: Select) -> Result<Selected> {
        let (_turn, idle) = self.pool.take().await?;
        let session = match idle.filter(|session| !session.client.is_closed()) {
            Some(session) => session,
            None => self.server.connect(self.schema.as_deref()).await.map_err(|_| unreadable())?,
        };
        match query(&session, &select).await {
            Ok(selected) => {
                self.pool.give_back(session);
                Ok(selected)
            }
            Err(error) if error.code() == Some(&SqlState::QUERY_CANCELED) => Err(too_slow()),
            Err(_) => Err(unreadable()),
        }
    }
}
