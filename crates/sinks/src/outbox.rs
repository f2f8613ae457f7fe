//! Webhooks' messages, which are queued in the transaction that stores their rows.
//!
//! A message about an unfinalized row is also kept in a second table until that row is final. A fork turns
//! those that it orphans into retractions.

use crate::{
    shared::{ONE_TEXT, literal},
    upkeep::Transact,
};
use counterfoil_core::{
    Checkpoint, Question,
    json::Json,
    table::{Cell, Chunk, ChunkBuilder, Column, ColumnType, Schema, Value, format_time, hash},
};
use std::sync::{Arc, LazyLock};

const MESSAGES_AT_ONCE: usize = 100;

static OUTBOX: LazyLock<Arc<Schema>> = LazyLock::new(|| schema("_counterfoil_outbox", ["sequence", "place"]));
static ANNOUNCED: LazyLock<Arc<Schema>> =
    LazyLock::new(|| schema("_counterfoil_announced", ["height", "event_index"]));

fn schema(name: &str, order: [&str; 2]) -> Arc<Schema> {
    let text = |name| Column::new(name, ColumnType::Text);
    let [first, second] = order.map(|name| Column::new(name, ColumnType::ORDINAL));
    let columns = vec![first, second, text("pipeline"), text("queue"), text("id"), text("body")];
    Arc::new(Schema { name: name.into(), columns, key: vec![2, 3, 0, 1] })
}

/// One webhook that waits to be sent.
#[derive(Clone, Debug)]
pub struct Message {
    /// Its place in its queue.
    pub order: (u64, u64),
    /// The same at every attempt, and different from every other message's.
    pub id: String,
    /// Its JSON.
    pub body: String,
}

/// What a sender asks of one queue.
#[derive(Clone, Debug)]
pub struct Errand {
    /// The pipeline.
    pub pipeline: String,
    /// The queue.
    pub queue: String,
    /// The messages up to this one have been delivered, and may go.
    pub delivered: Option<(u64, u64)>,
    /// Whether to count those that are left, which takes as long as they are many.
    pub counts: bool,
}

fn of_queue(pipeline: &str, queue: &str) -> String {
    format!("pipeline = {} AND queue = {}", literal(pipeline), literal(queue))
}

fn messages(chunk: &Chunk) -> Vec<Message> {
    let (ids, bodies, order) = (chunk.view("id"), chunk.view("body"), &chunk.views()[..2]);
    let message = |row| match (order[0].get(row), order[1].get(row), ids.get(row), bodies.get(row)) {
        (Value::Int(first), Value::Int(second), Value::Text(id), Value::Text(body)) => {
            Some(Message { order: (first as u64, second as u64), id: id.into(), body: body.into() })
        }
        _ => None,
    };
    (0..chunk.row_count()).filter_map(message).collect()
}

/// Adds a row to either table.
fn push(rows: &mut ChunkBuilder, order: (u64, u64), texts: [&str; 4]) {
    let [pipeline, queue, id, body] = texts.map(|text| Cell::Text(text.into()));
    rows.push(&[Cell::Int(order.0 as i64), Cell::Int(order.1 as i64), pipeline, queue, id, body]);
}

/// The messages of one commit or rollback.
struct Queued<'a> {
    checkpoint: &'a Checkpoint,
    rows: ChunkBuilder,
    count: u64,
    now: String,
}

impl<'a> Queued<'a> {
    fn new(checkpoint: &'a Checkpoint) -> Self {
        let now = format_time(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64);
        Self { checkpoint, rows: ChunkBuilder::new(OUTBOX.clone(), 0), count: 0, now }
    }

    /// Queues a message whose `data` has these `members`, and returns its id.
    fn push(&mut self, queue: &str, kind: &str, members: &str) -> String {
        let Checkpoint { pipeline, sequence, .. } = self.checkpoint;
        let body = format!(r#"{{"type":"{kind}","timestamp":"{}","data":{{{members}}}}}"#, self.now);
        // A row that leaves and comes back needs a new id, or the receiver would take it for a repeat.
        let id = format!("msg_{sequence}_{}_{:016x}", self.count, hash(body.as_bytes()));
        push(&mut self.rows, (*sequence, self.count), [pipeline, queue, &id, &body]);
        self.count += 1;
        id
    }
}

async fn insert<T: Transact>(tx: &T, rows: ChunkBuilder) -> Result<(), T::Fault> {
    let chunk = rows.finish();
    if chunk.row_count() > 0 { tx.insert(&[chunk]).await } else { Ok(()) }
}

pub(crate) async fn prepare<T: Transact>(tx: &T, question: &Question) -> Result<(), T::Fault> {
    if question.hooks.is_empty() {
        return Ok(());
    }
    tx.create(&OUTBOX).await?;
    tx.create(&ANNOUNCED).await
}

/// Queues a message for each row of `chunks` that is news.
pub(crate) async fn announce<T: Transact>(
    tx: &T,
    checkpoint: &Checkpoint,
    chunks: &[Chunk],
) -> Result<(), T::Fault> {
    let (pipeline, floor_height) = (&checkpoint.pipeline, checkpoint.trail.floor().next_height);
    let (mut queued, mut announced) = (Queued::new(checkpoint), ChunkBuilder::new(ANNOUNCED.clone(), 0));
    for (queue, hook) in &checkpoint.question.hooks {
        let first_height = hook.first_height.max(checkpoint.grown_at_height);
        for chunk in chunks
            .iter()
            .filter(|chunk| chunk.schema.name == hook.table && *chunk.heights().end() >= first_height)
        {
            let views = chunk.views();
            for (row, position) in (0..chunk.row_count()).map(|row| (row, chunk.position(row))) {
                if position.height < first_height {
                    continue;
                }
                let mut members = Json::default();
                members.raw("\"pipeline\":").value(pipeline).raw(",\"table\":").value(&hook.table);
                members.raw(",\"position\":").cursor(position.height, position.index);
                members.raw(",\"row\":").row(&chunk.schema, &views, row);
                let members = members.into_string();
                let id = queued.push(queue, "row.added", &members);
                if position.height >= floor_height {
                    push(&mut announced, (position.height, position.index), [pipeline, queue, &id, &members]);
                }
            }
        }
        let settled = format!("{} AND height < {floor_height}", of_queue(pipeline, queue));
        tx.run(&format!("DELETE FROM {} WHERE {settled}", tx.name(&ANNOUNCED.name))).await?;
    }
    insert(tx, queued.rows).await?;
    insert(tx, announced).await
}

/// Queues a retraction for each announced row past the cursor, newest first.
pub(crate) async fn retract<T: Transact>(tx: &T, checkpoint: &Checkpoint) -> Result<(), T::Fault> {
    let (table, mut queued) = (tx.name(&ANNOUNCED.name), Queued::new(checkpoint));
    for queue in checkpoint.question.hooks.keys() {
        let orphaned = format!(
            "{} AND height >= {}",
            of_queue(&checkpoint.pipeline, queue),
            checkpoint.cursor().next_height
        );
        let sql = format!(
            "{} WHERE {orphaned} ORDER BY t.height DESC, t.event_index DESC",
            T::DIALECT.select(&ANNOUNCED, &table)
        );
        for Message { id, body, .. } in messages(&tx.read(&ANNOUNCED, &sql).await?) {
            queued.push(queue, "row.retracted", &format!(r#"{body},"retracts":"{id}""#));
        }
        tx.run(&format!("DELETE FROM {table} WHERE {orphaned}")).await?;
    }
    insert(tx, queued.rows).await
}

/// Empties the queues that `kept` no longer has.
pub(crate) async fn forget<T: Transact>(
    tx: &T,
    stored: &Checkpoint,
    kept: &Question,
) -> Result<(), T::Fault> {
    for queue in Vec::from_iter(stored.question.hooks.keys().filter(|queue| !kept.hooks.contains_key(*queue)))
    {
        for table in [&OUTBOX.name, &ANNOUNCED.name] {
            tx.run(&format!("DELETE FROM {} WHERE {}", tx.name(table), of_queue(&stored.pipeline, queue)))
                .await?;
        }
    }
    Ok(())
}

/// The next messages of a queue, and its length if the errand asks for that.
pub(crate) async fn fetch<T: Transact>(
    tx: &T,
    errand: &Errand,
) -> Result<(Vec<Message>, Option<u64>), T::Fault> {
    let (table, queue) = (tx.name(&OUTBOX.name), of_queue(&errand.pipeline, &errand.queue));
    if let Some((sequence, place)) = errand.delivered {
        tx.run(&format!("DELETE FROM {table} WHERE {queue} AND (sequence, place) <= ({sequence}, {place})"))
            .await?;
    }
    let select = T::DIALECT.select(&OUTBOX, &table);
    let sql = format!("{select} WHERE {queue} ORDER BY t.sequence, t.place LIMIT {MESSAGES_AT_ONCE}");
    let next = messages(&tx.read(&OUTBOX, &sql).await?);
    if next.len() < MESSAGES_AT_ONCE || !errand.counts {
        let count = Some(next.len() as u64).filter(|_| next.len() < MESSAGES_AT_ONCE);
        return Ok((next, count));
    }
    let counted =
        tx.read(&ONE_TEXT, &format!("SELECT CAST(count(*) AS text) FROM {table} WHERE {queue}")).await?;
    let count = counted.views()[0].text(0, &mut String::new()).and_then(|count| count.parse().ok());
    Ok((next, count))
}
