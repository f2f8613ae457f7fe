//! `/v1/index/…`: a Stacks index in the shape of Secondlayer's API.

mod rows;

use crate::{
    pages::{List, Parameters, Window, page, write_tip},
    reply::{Refusal, answer},
};
use axum::{
    Router,
    extract::{Path, RawQuery, State},
    response::Response,
    routing::get,
};
use counterfoil_core::{BlockHash, Position, json::Json};
use counterfoil_index::Index;
use counterfoil_stacks::{FIRST_EVENT_INDEX, FIRST_TRANSACTION_INDEX, Filter, Kind, Selector};
use rows::{Shape, View};
use serde_json::json;
use std::collections::BTreeSet;

const ROUTES: [&str; 7] =
    ["contract-calls", "events", "ft-transfers", "nft-transfers", "transactions", "blocks", "canonical"];
/// Secondlayer's routes that need more than blocks, or more than an index of them.
const NOT_SERVED: [&str; 7] = ["mempool", "stacking", "pox", "pox5", "sbtc", "contracts", "proof"];

pub(crate) fn routes(base: &str, index: &Index) -> Router {
    Router::new()
        .route(base, get(async || axum::Json(json!({"routes": ROUTES, "not_served": NOT_SERVED}))))
        .route(&format!("{base}/{{*route}}"), get(dispatch))
        .with_state(index.clone())
}

async fn dispatch(
    State(index): State<Index>,
    Path(route): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Response, Refusal> {
    let mut parameters = Parameters::new(query.as_deref());
    let (selector, shape) = match route.trim_end_matches('/').split('/').collect::<Vec<_>>()[..] {
        ["contract-calls"] => (
            selector(&mut parameters, Kind::ContractCall, &["contract_id", "function_name", "sender"])?,
            Shape::Call,
        ),
        ["events"] => {
            let (Some(name), None) = take_either(&mut parameters, "event_type", "types")? else {
                return Err(Refusal::invalid("give exactly one `event_type`"));
            };
            let kind = Kind::event_named(&name).map_err(Refusal::invalid)?;
            let with_context = parameters.take("tx_context")?.is_some_and(|value| value == "true");
            (event_selector(&mut parameters, kind)?, Shape::Event { with_context })
        }
        [name @ ("ft-transfers" | "nft-transfers")] => {
            let kind = if name == "ft-transfers" { Kind::FtTransfer } else { Kind::NftTransfer };
            (event_selector(&mut parameters, kind)?, Shape::Event { with_context: false })
        }
        ["transactions"] => {
            let name = parameters.take("type")?;
            let kind = transaction_kinds(name.as_deref());
            if kind.is_empty() {
                return Err(Refusal::invalid("`type` is not a type of transaction"));
            }
            (
                Selector {
                    kind,
                    ..selector(&mut parameters, Kind::ContractCall, &["contract_id", "sender"])?
                },
                Shape::Transaction,
            )
        }
        ["blocks"] => (Selector::of(Kind::Block), Shape::Block),
        ["canonical"] => (Selector::of(Kind::Block), Shape::Canonical),
        ["blocks", id] => return parameters.finish().and(block(&index, id).await),
        ["transactions", id] => {
            let selector =
                Selector { kind: transaction_kinds(None), id: Some(hash(id)?), ..Selector::default() };
            return parameters
                .finish()
                .and(one(&index, selector, None, "transaction", Shape::Transaction).await);
        }
        ref steps => {
            let message = match steps.iter().any(|step| NOT_SERVED.contains(step)) {
                true => {
                    "Counterfoil does not serve the mempool, PoX, sBTC, proofs or contract schemas. It serves"
                }
                false => "there is no such route. There are",
            };
            return Err(Refusal::not_found(format!("{message} {}", ROUTES.join(", ")))
                .with("path", format!("/v1/index/{route}")));
        }
    };
    if parameters.take("trait")?.is_some() {
        return Err(Refusal::invalid(
            "`trait` is not served, because contracts are not analysed here. List them in `contract_id`",
        ));
    }
    let (key, first_index, index_count) = match shape {
        Shape::Call => {
            ("contract_calls", FIRST_TRANSACTION_INDEX, FIRST_EVENT_INDEX - FIRST_TRANSACTION_INDEX)
        }
        Shape::Transaction => {
            ("transactions", FIRST_TRANSACTION_INDEX, FIRST_EVENT_INDEX - FIRST_TRANSACTION_INDEX)
        }
        Shape::Event { .. } => ("events", FIRST_EVENT_INDEX, u64::MAX),
        Shape::Block => ("blocks", 0, 1),
        Shape::Canonical => ("canonical", 0, 1),
    };
    let list = List {
        key,
        indexes: first_index..first_index.saturating_add(index_count),
        tells_of_forks: index_count > 1,
    };
    let (window, view) = (Window::take(&mut parameters)?, View::new(shape, &mut parameters, &index)?);
    parameters.finish()?;
    page(&index, &Filter::from(selector).to_json(), window, list, move |json, records, snapshot| {
        view.write(json, records, snapshot)
    })
    .await
}

fn take_either(
    parameters: &mut Parameters<'_>,
    name: &str,
    alias: &str,
) -> Result<(Option<String>, Option<String>), Refusal> {
    let mut given = [parameters.take(name)?, parameters.take(alias)?].into_iter().flatten().map(String::from);
    Ok((given.next(), given.next()))
}

fn transaction_kinds(name: Option<&str>) -> BTreeSet<Kind> {
    Kind::all().filter(|kind| kind.is_transaction() && name.is_none_or(|name| kind.name() == name)).collect()
}

/// A selector of `kind` from the parameters called `names`. Any other is left, and so refused.
fn selector(parameters: &mut Parameters<'_>, kind: Kind, names: &[&str]) -> Result<Selector, Refusal> {
    let mut values = |name: &str| match names.contains(&name) {
        true => Ok::<_, Refusal>(parameters.take_list(name)?.into_iter().flatten().collect()),
        false => Ok(BTreeSet::new()),
    };
    Ok(Selector {
        contract_id: values("contract_id")?,
        function_name: values("function_name")?,
        asset_identifier: values("asset_identifier")?,
        sender: values("sender")?,
        recipient: values("recipient")?,
        ..Selector::of(kind)
    })
}

fn event_selector(parameters: &mut Parameters<'_>, kind: Kind) -> Result<Selector, Refusal> {
    let names = [
        ("contract_id", kind.has_contract()),
        ("asset_identifier", kind.has_asset()),
        ("sender", kind.has_sender()),
        ("recipient", kind.has_recipient()),
    ];
    selector(parameters, kind, &names.map(|(name, applies)| if applies { name } else { "" }))
}

fn hash(text: &str) -> Result<BlockHash, Refusal> {
    text.parse().map_err(|_| Refusal::invalid("an id is `0x` and 64 hex digits"))
}

async fn block(index: &Index, id: &str) -> Result<Response, Refusal> {
    let height = id.parse::<u64>().ok().filter(|height| id.len() < 20 && height >> 62 == 0);
    let id = height.is_none().then(|| hash(id)).transpose()?;
    one(index, Selector { id, ..Selector::of(Kind::Block) }, height, "block", Shape::Block).await
}

/// The first record that `selector` matches, at `height` or anywhere, as `{KEY, tip}`.
async fn one(
    index: &Index,
    selector: Selector,
    height: Option<u64>,
    key: &'static str,
    shape: Shape,
) -> Result<Response, Refusal> {
    let (prepared, snapshot) = (index.prepare(&Filter::from(selector).to_json())?, index.snapshot()?);
    let (view, first) = (
        View::new(shape, &mut Parameters::new(None), index)?,
        Position::start_of(height.unwrap_or(snapshot.heights.start)),
    );
    let body = snapshot.reading(prepared, first, move |snapshot, prepared| {
        let records =
            snapshot.find(prepared, first, height.map_or(u64::MAX, |height| height + 1), 1)?.records;
        let mut json = Json::default();
        view.write(json.raw("{\"").raw(key).raw("\":"), &records, snapshot)?;
        write_tip(json.raw("\"tip\":"), Some(snapshot)).raw("}");
        Ok((records.record_count() > 0).then_some(json.0))
    });
    answer(
        "application/json",
        body.await?.ok_or_else(|| Refusal::not_found(format!("the index holds no such {key}")))?,
    )
}
