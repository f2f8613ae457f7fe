//! `/pipelines/{name}/tables/{table}`: stored rows, read-only.

use crate::{
    Server,
    reply::{Refusal, answer},
};
use axum::{
    Router,
    extract::{Path, RawQuery, State},
    response::Response,
    routing::get,
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use counterfoil_core::{
    Error,
    json::Json,
    table::{Column, ColumnType, REJECTS_TABLE, Relation, Schema, Select, Selected, TableReader},
};
use std::{collections::BTreeSet, sync::Arc};
use tokio::sync::Semaphore;

const DEFAULT_ROWS: usize = 100;
const MOST_ROWS: usize = 1000;
const MOST_VALUES: usize = 200;
/// Requests that may wait for the databases at once. More are told to come back.
static WAITING: Semaphore = Semaphore::const_new(256);

/// The tables of one pipeline that may be read.
pub struct ServedTables {
    /// What reads them.
    pub reader: Arc<dyn TableReader>,
    /// Its tables of events.
    pub events: Vec<Arc<Schema>>,
    /// Its sums and latest rows.
    pub derived: Vec<Arc<Schema>>,
    /// The names of those that need no token.
    pub public: BTreeSet<String>,
}

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new().route("/pipelines/{name}/tables/{table}", get(rows))
}

async fn rows(
    State(server): State<Arc<Server>>,
    Path((pipeline, table)): Path<(String, String)>,
    RawQuery(query): RawQuery,
) -> Result<Response, Refusal> {
    server.pipeline(&pipeline)?;
    let tables = server
        .tables
        .get(&pipeline)
        .ok_or_else(|| Refusal::not_found("this pipeline's sink cannot be queried"))?;
    let schemas = || tables.events.iter().chain(&tables.derived).chain([&*REJECTS_TABLE]);
    let schema = schemas().find(|schema| schema.name == table).ok_or_else(|| {
        Refusal::not_found("the pipeline has no such table")
            .with("names", Vec::from_iter(schemas().map(|schema| schema.name.as_str())))
    })?;
    let mut select =
        parse(pipeline, schema, query.as_deref().unwrap_or_default()).map_err(Refusal::invalid)?;
    if table == REJECTS_TABLE.name {
        select.conditions.push((0, Relation::Equal, vec![select.pipeline.clone()]));
    }
    // One more row tells whether there is another page.
    let (limit, order, is_descending) = (select.limit, select.order.clone(), select.is_descending);
    select.limit += 1;
    let _place = WAITING
        .try_acquire()
        .map_err(|_| Error::Unavailable("too many queries are waiting. Try again".into()))?;
    let Selected { rows, is_cut, receipt } = tables.reader.select(select).await?;

    let (views, count, mut json) =
        (rows.views(), rows.row_count().min(limit), Json(Vec::with_capacity(1024)));
    (0..count).fold(json.raw("{\"rows\":["), |json, row| json.row(schema, &views, row).raw(",")).close(b']');
    let next_cursor = (is_cut || rows.row_count() > limit).then(|| {
        let values =
            order.iter().map(|&place| views[place].text(count - 1, &mut String::new()).map(str::to_owned));
        let cursor = serde_json::json!([order, is_descending, Vec::from_iter(values)]);
        BASE64_URL_SAFE_NO_PAD.encode(cursor.to_string())
    });
    json.raw(",\"next_cursor\":").value(&next_cursor).raw(",\"checkpoint\":").value(&receipt).raw("}");
    answer("application/json", json.0)
}

fn parse(pipeline: String, schema: &Arc<Schema>, query: &str) -> Result<Select, String> {
    let place = |name: &str| {
        let column = schema.column(name)?;
        Ok::<_, String>(
            schema.columns.iter().position(|known| known.name == column.name).expect("it is there"),
        )
    };
    let (conditions, order) = (Vec::new(), schema.key.clone());
    let mut select = Select {
        pipeline,
        schema: schema.clone(),
        conditions,
        order,
        is_descending: false,
        after: None,
        limit: DEFAULT_ROWS,
    };
    let mut cursor = None;
    for (count, (name, value)) in form_urlencoded::parse(query.as_bytes()).enumerate() {
        match &*name {
            _ if count >= MOST_VALUES => {
                return Err(format!("a query may have up to {MOST_VALUES} parameters"));
            }
            "cursor" => cursor = Some(value).filter(|cursor| !cursor.is_empty()),
            "limit" => {
                let limit = value
                    .parse::<u64>()
                    .ok()
                    .filter(|limit| *limit > 0)
                    .ok_or("`limit` must be a whole number from 1")?;
                select.limit = limit.min(MOST_ROWS as u64) as usize;
            }
            "order" => {
                let (name, direction) = value.split_once('.').unwrap_or((&value, "asc"));
                select.is_descending = name.starts_with('-') || direction == "desc";
                if !["asc", "desc"].contains(&direction) {
                    return Err("`order` is COLUMN, or -COLUMN for the greatest first".into());
                }
                let first = Some(name.trim_start_matches('-'))
                    .filter(|name| !name.is_empty())
                    .map(place)
                    .transpose()?;
                if first
                    .is_some_and(|first| schema.columns[first].is_unbounded && !schema.key.contains(&first))
                {
                    return Err(format!("`{name}` may be of any length, so rows cannot be ordered by it"));
                }
                select.order = first
                    .into_iter()
                    .chain(schema.key.iter().copied().filter(|key| Some(*key) != first))
                    .collect();
            }
            _ => {
                let (column, relation) = match name.rsplit_once('.').unwrap_or((&name, "eq")) {
                    (column, "eq") => (column, Relation::Equal),
                    (column, "gt") => (column, Relation::Above),
                    (column, "gte") => (column, Relation::AtLeast),
                    (column, "lt") => (column, Relation::Below),
                    (column, "lte") => (column, Relation::AtMost),
                    _ => return Err("a filter is COLUMN, or COLUMN.gt, .gte, .lt, .lte or .eq".into()),
                };
                let (place, conditions) = (place(column)?, &mut select.conditions);
                let value = schema.columns[place].spell(&value)?;
                match conditions
                    .iter_mut()
                    .find(|known| relation == Relation::Equal && (known.0, known.1) == (place, relation))
                {
                    Some((.., values)) => values.push(value),
                    None => conditions.push((place, relation, vec![value])),
                }
            }
        }
    }
    let foreign = "`cursor` is not one that this table gave for this `order`";
    select.after = cursor.map(|cursor| read_cursor(&select, &cursor).ok_or(foreign)).transpose()?;
    Ok(select)
}

fn read_cursor(select: &Select, cursor: &str) -> Option<Vec<Option<String>>> {
    let (order, is_descending, values): (Vec<usize>, bool, Vec<Option<String>>) =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(cursor).ok()?).ok()?;
    let fits = |(&place, value): (&usize, &Option<String>)| match (&select.schema.columns[place], value) {
        (column, None) => column.nullable,
        (Column { ty: ColumnType::Text, .. }, Some(text)) => !text.contains('\0'),
        (column, Some(text)) => column.spell(text).as_ref() == Ok(text),
    };
    let is_ours =
        order == select.order && is_descending == select.is_descending && values.len() == order.len();
    (is_ours && order.iter().zip(&values).all(fits)).then_some(values)
}
